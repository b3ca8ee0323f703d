"""TOOLCRIB_KEY=… python with_pydantic_ai.py PROVIDER:MODEL "What is in the plan?" """

import asyncio
import os
import sys
import uuid

from pydantic_ai import Agent
from pydantic_ai.mcp import MCPToolset

URL = os.environ.get("TOOLCRIB_MCP_URL", "http://127.0.0.1:8000/mcp")


async def ask(model, question, url=URL, key=None):
    headers = {"Authorization": f"Bearer {key or os.environ['TOOLCRIB_KEY']}", "Toolcrib-Session": uuid.uuid4().hex}
    return await Agent(model, toolsets=[MCPToolset(url, headers=headers)]).run(question)


if __name__ == "__main__":
    print(asyncio.run(ask(*sys.argv[1:])).output)
