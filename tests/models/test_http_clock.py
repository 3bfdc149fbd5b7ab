"""Stalls and backoff on a virtual clock, which real sockets could not keep up with."""

import itertools

import anyio
import httpx2
import pytest

from meshflow import Agent, ModelError
from meshflow.models import OpenAIChat
from tests.support.server import DONE, delta, token


def agent(handler, **settings):
    client = httpx2.AsyncClient(transport=httpx2.MockTransport(handler))
    model = OpenAIChat("m", base_url="http://127.0.0.1/v1", http_client=client, **settings)
    return Agent("a", model=model)


def paced(seconds, chunks):
    class Body(httpx2.AsyncByteStream):
        async def __aiter__(self):
            for chunk in chunks:
                await anyio.sleep(seconds)
                yield chunk

    return lambda request: httpx2.Response(200, stream=Body())


@pytest.mark.trio
@pytest.mark.parametrize("filler", [b":\n\n", b"data: : keepalive\n\n", token("")])
async def test_keep_alives_do_not_hold_off_a_stall(autojump_clock, filler):
    chunks = itertools.chain([token("Hi")], itertools.repeat(filler))
    with pytest.raises(ModelError, match="no output for 300 s"):
        await agent(paced(7, chunks)).run("Hi")
    assert anyio.current_time() == 307


@pytest.mark.trio
@pytest.mark.parametrize(
    "progress",
    [
        token("a"),
        delta(reasoning="a"),
        delta(tool_calls=[{"function": {"name": "f", "arguments": "a"}}]),
    ],
)
async def test_any_output_holds_off_a_stall(autojump_clock, progress):
    with pytest.raises(ModelError, match="no output for 10 s"):
        await agent(paced(9, [progress] * 5 + [b":\n\n"] * 2), stall_timeout=10, max_retries=0).run(
            "Hi"
        )
    assert anyio.current_time() == 5 * 9 + 10


@pytest.mark.trio
async def test_without_a_stall_timeout_a_model_may_take_its_time(autojump_clock):
    result = await agent(paced(9999, [token("a"), DONE]), stall_timeout=None).run("Hi")
    assert result.output == "a"


@pytest.mark.trio
async def test_waiting_for_a_slow_reader_is_no_stall(autojump_clock):
    slow = agent(paced(1, [token("a")] * 6 + [DONE]), stall_timeout=10)
    tokens = []
    async with slow.stream("Hi", buffer_size=1) as stream:
        async for text in stream:
            tokens.append(text)
            await anyio.sleep(100)
    assert tokens == ["a"] * 6


@pytest.mark.trio
async def test_backoff_doubles_up_to_a_ceiling(autojump_clock):
    times = []

    def busy(request):
        times.append(anyio.current_time())
        return httpx2.Response(503)

    with pytest.raises(ModelError, match="503"):
        await agent(busy, max_retries=6).run("Hi")
    for (before, after), full in zip(itertools.pairwise(times), [0.5, 1, 2, 4, 8, 8], strict=True):
        assert 0.75 * full <= after - before <= full


@pytest.mark.trio
async def test_a_hint_is_obeyed_until_it_would_pass_the_deadline(autojump_clock):
    limited = agent(lambda request: httpx2.Response(429, headers={"retry-after": "40"}))
    with pytest.raises(ModelError, match=r"429.*wait of 40 s"), anyio.fail_after(60):
        await limited.run("Hi")
    assert anyio.current_time() == 40


@pytest.mark.trio
async def test_a_blocked_loop_is_no_stall(autojump_clock):
    async def block():
        await anyio.sleep(0.5)
        autojump_clock.jump(60)

    chunks = [b":\n\n", token("a"), DONE]  # reading the output takes more than one step
    slow = agent(paced(0.01, [b":\n\n"] * 51 + chunks), stall_timeout=10, max_retries=0)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(block)
        assert (await slow.run("Hi")).output == "a"
