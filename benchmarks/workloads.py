"""The same work through meshflow and by hand. Each function returns the tokens that it read."""

import asyncio
import functools
import json

import anyio
import httpx2

from meshflow import Agent, Team
from meshflow.models import OpenAIChat
from meshflow.testing import FunctionModel


@functools.cache
def ssl_context():
    return httpx2.create_ssl_context()


async def count_tokens(node, **options):
    count = 0
    async for chunk in node.stream_chunks("go", **options):
        if chunk.is_token:
            count += 1
    return count


def parallel(model, agents):
    return Team([Agent(f"agent{number}", model=model) for number in range(agents)], "parallel")


async def team_over_http(url, agents, protocol=OpenAIChat):
    return await count_tokens(parallel(protocol("bench", base_url=url), agents))


async def runs_over_http(url, runs):
    agent, counts = Agent("agent", model=OpenAIChat("bench", base_url=url)), []

    async def read():
        counts.append(await count_tokens(agent))

    async with anyio.create_task_group() as tasks:
        for _ in range(runs):
            tasks.start_soon(read)
    return sum(counts)


async def bare_over_http(url, streams):
    """httpx2 and `json.loads`, with a client for each stream, as one large pool is slower."""
    count = 0

    async def read():
        nonlocal count
        body = {"model": "bench", "messages": [{"role": "user", "content": "go"}], "stream": True}
        async with (
            httpx2.AsyncClient(verify=ssl_context(), timeout=None) as client,
            client.stream("POST", f"{url}/chat/completions", json=body) as response,
        ):
            async for line in response.aiter_lines():
                if line.startswith("data: {"):
                    choices = json.loads(line[6:])["choices"]
                    if choices and choices[0]["delta"].get("content"):
                        count += 1

    async with anyio.create_task_group() as tasks:
        for _ in range(streams):
            tasks.start_soon(read)
    return count


async def words(tokens):
    for _ in range(tokens):
        yield " word"


async def team_in_process(agents, tokens):
    return await count_tokens(parallel(FunctionModel(lambda request: words(tokens)), agents))


async def bare_in_process(agents, tokens):
    """asyncio tasks that put the same generator's tokens in a `Queue(64)`."""
    queue = asyncio.Queue(64)

    async def produce(name):
        async for word in words(tokens):
            await queue.put((name, word))

    async with asyncio.TaskGroup() as tasks:
        for number in range(agents):
            tasks.create_task(produce(f"agent{number}"))
        for _ in range(agents * tokens):
            await queue.get()
    return agents * tokens
