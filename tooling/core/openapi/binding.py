"""What is pinned of an operation beside its definition: all that decides where and how its request is sent."""

from typing import Required, TypedDict


class ParameterBinding(TypedDict, total=False):
    name: Required[str]  # in the request
    location: Required[str]  # path, query or header
    style: Required[str]  # one of OpenAPI's, or "json"
    explode: Required[bool]


class FieldBinding(TypedDict, total=False):
    """How one field of a form or a multipart body is written, where that is not the default."""

    style: str
    explode: bool
    content_type: str
    file: bool


class BodyBinding(TypedDict, total=False):
    format: Required[str]  # json, form, multipart, text or file
    media_type: Required[str]
    fields: dict[str, FieldBinding]


class OperationBinding(TypedDict, total=False):
    method: Required[str]
    path: Required[str]
    server: str  # Left out if the upstream has a `url`, which its route pins.
    parameters: dict[str, ParameterBinding]  # by the name of the argument
    body: BodyBinding
