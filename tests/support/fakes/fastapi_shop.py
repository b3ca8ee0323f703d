"""A FastAPI application, which writes its own OpenAPI description and parses each request by it."""

import base64
import socket
import threading
from contextlib import contextmanager
from datetime import date
from typing import Annotated, Literal

import uvicorn
from fastapi import Body, FastAPI, File, Form, Header, HTTPException, Query, Response, UploadFile
from pydantic import BaseModel, Field

app = FastAPI(generate_unique_id_function=lambda route: route.name)


class Card(BaseModel):
    kind: Literal["card"]
    number: str


class Cash(BaseModel):
    kind: Literal["cash"]


class Item(BaseModel):
    name: str
    price: float = Field(gt=0)
    parts: list["Item"] = []


class Order(BaseModel):
    item: Item
    payment: Card | Cash = Field(discriminator="kind")
    due: date | None = None


class Filters(BaseModel):
    tags: list[str] = []
    in_stock: bool | None = None
    limit: int = 10


@app.post("/orders", status_code=201)
def order(order: Order) -> Order:
    if order.item.name == "unicorn":
        raise HTTPException(409, "No unicorn is in stock.")
    if order.item.name == "crash":
        raise RuntimeError("the order may have been saved")
    return order


@app.get("/items/")
def search(filters: Annotated[Filters, Query()], x_shop: Annotated[str | None, Header()] = None):
    return filters.model_dump() | {"shop": x_shop}


@app.get("/items/all")
def all_items() -> list[str]:
    return ["nut", "bolt"]


@app.get("/items/{name}")
def item(name: str):
    return {"name": name}


@app.get("/files/{path:path}")
def file(path: str):
    return {"path": path}


@app.put("/note")
def note(text: Annotated[str | None, Body()] = None):
    return {"text": text}


@app.post("/login")
def form(user: Annotated[str, Form()], roles: Annotated[list[str], Form()], stay: Annotated[bool, Form()] = False):
    return {"user": user, "roles": roles, "stay": stay}


@app.post("/upload")
def upload(files: list[UploadFile], title: Annotated[str, Form()], cover: Annotated[bytes | None, File()] = None):
    received = [[each.filename, each.content_type, base64.b64encode(each.file.read())] for each in files]
    return {"title": title, "files": received, "cover": cover}


@app.post("/avatar")
def avatar(image: UploadFile | None = None):
    return Response(image.file.read(), media_type=image.content_type) if image else Response(status_code=204)


@contextmanager
def fastapi_shop():
    """Serve the application on a thread, and give its address."""
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="off"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()
