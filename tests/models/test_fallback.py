import pytest

from meshflow import Agent, ModelError, ToolCall
from meshflow.models import Fallback, OpenAIChat
from meshflow.testing import ScriptedModel
from tests.support.grammar import collect, kinds
from tests.support.server import CUT, Response, Server, answer, refusal, token

pytestmark = pytest.mark.anyio


def over(server, **settings):
    first, second = (OpenAIChat(name, base_url=server.url, max_retries=0) for name in ("1", "2"))
    return Agent("a", model=Fallback(first, second, **settings))


async def test_a_refusal_moves_on_without_an_error_chunk():
    with Server(refusal(401), answer("Hi")) as server:
        result = await over(server).run("go")
    assert (result.status, result.output) == ("completed", "Hi")
    assert {name: usage.tokens for name, usage in result.usage_by_model.items()} == {
        "1": 0,
        "2": 11,
    }


async def test_a_broken_stream_moves_on_only_with_midstream():
    broken = Response([token("Hel"), CUT])
    with Server(broken, broken, broken, answer("Hi")) as server:
        with pytest.raises(ModelError, match="model '1'"):
            await over(server).run("go")
        with pytest.raises(ModelError, match="model '1'"):
            _ = [text async for text in over(server, midstream=True).stream("go")]
        stream = over(server, midstream=True).stream_chunks("go")
        chunks = await collect(stream)
    assert kinds(chunks) == ["node_start", "token", "reset", "token", "node_end", "done"]
    assert (stream.result.output, stream.result.usage_by_model["1"].estimated) == ("Hi", True)


async def test_a_reset_keeps_what_was_said_before_a_tool_call():
    first = ScriptedModel(["Wait. ", ToolCall("x")], ["Hel", ModelError("cut")])
    agent = Agent("a", model=Fallback(first, ScriptedModel("Hi"), midstream=True))
    chunks = await collect(agent.stream_chunks("go"))
    assert [chunk.content for chunk in chunks if chunk.kind == "reset"] == ["Wait. "]


async def test_when_all_fail_every_cause_is_named():
    with Server(refusal(401, "bad key"), refusal(429, "busy")) as server:
        with pytest.raises(ModelError, match=r"bad key.*busy") as caught:
            await over(server).run("go")
        assert caught.value.status_code == 429


async def test_a_bug_is_not_a_reason_to_move_on():
    spare = ScriptedModel("unused")
    with pytest.raises(KeyError):
        await Agent("a", model=Fallback(ScriptedModel(KeyError()), spare)).run("go")
    assert spare.requests == []
