import anyio
import pytest

from meshflow import Agent, Message, ModelError, Usage
from meshflow.models import Model, Price, Reply
from meshflow.testing import FunctionModel, ScriptedModel
from tests.support.fakes import echo, scripted
from tests.support.grammar import collect, kinds


@pytest.mark.anyio
async def test_the_request_holds_instructions_history_and_task():
    agent = scripted("a", "Fine.", instructions="Be brief.")
    history = [Message("user", "Hi"), Message("assistant", "Hello")]
    result = await agent.run("How are you?", history=iter(history))
    task = Message("user", "How are you?")
    assert agent.model.requests[0].messages == (Message("system", "Be brief."), *history, task)
    assert result.messages == [task, Message("assistant", "Fine.", "a")]
    assert (result.status, result.output, result.value) == ("completed", "Fine.", None)


@pytest.mark.anyio
async def test_usage_is_the_providers_own_and_is_priced():
    usage = Usage(input_tokens=1000, output_tokens=10, cached_tokens=600)
    model = ScriptedModel(["x", usage], name="m", price=Price(input=2, output=10, cached_input=1))
    stream = Agent("a", model=model).stream_chunks("go")
    *_, end, done = await collect(stream)
    for metadata in (end.metadata, done.metadata):
        assert (metadata["tokens"], metadata["requests"]) == (1010, 1)
        assert metadata["cost_usd"] == pytest.approx(0.0015)
        assert not metadata["estimated"]
    assert stream.result.usage_by_model == {"m": stream.result.usage}


@pytest.mark.anyio
async def test_stream_raises_the_cause_after_the_tokens():
    tokens = []
    with pytest.raises(ValueError, match="boom"):
        async for token in scripted("a", ["x", "y", ValueError("boom")]).stream("go"):
            tokens.append(token)
    assert tokens == ["x", "y"]


@pytest.mark.anyio
async def test_the_runs_model_overrides_the_agents():
    assert (await echo("a").run("go", model=ScriptedModel("other"))).output == "other"


@pytest.mark.anyio
async def test_with_no_model_the_error_says_how_to_set_one():
    with pytest.raises(ModelError, match="MESHFLOW_MODEL"):
        await Agent("a").run("go")


@pytest.mark.anyio
async def test_reasoning_is_streamed_but_is_not_output():
    class Thinker(Model):
        async def generate(self, request, emit):
            await emit.reasoning("hmm")
            await emit("")
            await emit("yes")
            return Reply(finish_reason="length")

    chunks = await collect(Agent("a", model=Thinker()).stream_chunks("go"))
    assert kinds(chunks) == ["node_start", "reasoning", "token", "node_end", "done"]
    assert (chunks[-1].content, chunks[-2].metadata["finish_reason"]) == ("yes", "length")


@pytest.mark.anyio
async def test_misuse_of_the_model_interface_is_named():
    kept = []

    class Forgetful(Model):
        async def generate(self, request, emit):
            kept.append(emit)

    async def numbers(request):
        yield 1

    with pytest.raises(TypeError, match="must be of type Reply"):
        await Agent("a", model=Forgetful()).run("go")
    with pytest.raises(RuntimeError, match="after generate had returned"):
        await kept[0]("late")
    with pytest.raises(TypeError, match="must emit str, not int"):
        await Agent("a", model=FunctionModel(numbers)).run("go")
    with pytest.raises(TypeError, match="async generator"):
        await Agent("a", model=FunctionModel(anyio.sleep)).run("go")
    with pytest.raises(ModelError, match="no reply for request 1"):
        await scripted("a").run("go")


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        (" ", {}, "blank"),
        (3, {}, "name must be of type str"),
        ("a", {"model": "acme:big"}, "provider must be one of"),
        ("a", {"model": object()}, "Model or a string"),
        ("a", {"timeout": "3"}, "timeout must be a number"),
    ],
)
def test_a_mistake_in_the_definition_is_refused(name, settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Agent(name, **settings)
