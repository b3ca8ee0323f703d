"""TOOLCRIB_KEY=… python with_openai_agents.py MODEL "What is in the plan?" """

import asyncio
import os
import sys
import uuid

from agents import Agent, Runner
from agents.mcp import MCPServerStreamableHttp

URL = os.environ.get("TOOLCRIB_MCP_URL", "http://127.0.0.1:8000/mcp")


async def ask(model, question, url=URL, key=None):
    headers = {"Authorization": f"Bearer {key or os.environ['TOOLCRIB_KEY']}", "Toolcrib-Session": uuid.uuid4().hex}
    # The SDK's own 5 seconds would give up on a call that waits for a person.
    params = {"url": url, "headers": headers, "timeout": 60}
    async with MCPServerStreamableHttp(params, client_session_timeout_seconds=600) as toolcrib:
        return await Runner.run(Agent(name="assistant", model=model, mcp_servers=[toolcrib]), question)


if __name__ == "__main__":
    print(asyncio.run(ask(*sys.argv[1:])).final_output)
