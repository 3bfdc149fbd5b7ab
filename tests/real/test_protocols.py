"""All three protocols, against real llama.cpp and Ollama servers."""

import dataclasses
import os
from typing import Annotated, Literal

import msgspec
import pytest

from meshflow import Agent, File, Message, ModelError, ToolCall, WebSearch
from tests.models.test_protocols import AWKWARD
from tests.models.wire import COMPATIBLE

pytestmark = pytest.mark.anyio

DOT = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgABSK+kcQAAAABJRU5ErkJggg=="
HONOUR_A_SCHEMA = [("llama", "chat"), ("ollama", "chat"), ("ollama", "responses")]
everywhere = pytest.mark.parametrize(
    ("server", "protocol"),
    [(server, name) for server in ("llama", "ollama") for name in COMPATIBLE],
)


def model(server, protocol, max_tokens, name="smollm2"):
    variable = f"MESHFLOW_TEST_{server.upper()}_URL"
    if not (url := os.environ.get(variable, "").strip().rstrip("/")):
        pytest.skip(f"set {variable} to a server that has smollm2, without /v1")
    settings = {"provider": "ollama"} if server == "ollama" else {}
    return COMPATIBLE[protocol](
        name, base_url=f"{url}/v1", max_tokens=max_tokens, temperature=0, **settings
    )


def example(city, id):
    """The model is too small to call a tool without having seen it done."""
    return [
        Message("user", f"What is the weather in {city}?"),
        Message("assistant", tool_calls=[ToolCall("get_weather", {"city": city}, id=id)]),
        Message("tool", "sunny", call_id=id),
        Message("assistant", f"It is sunny in {city}."),
    ]


@everywhere
async def test_a_search_is_refused_and_never_skipped(server, protocol):
    with pytest.raises(ModelError, match="no web search"):
        await Agent("a", model=model(server, protocol, 4), tools=[WebSearch()]).run("Hi")


@everywhere
async def test_a_model_that_cannot_reason_answers_at_any_level(server, protocol):
    agent = Agent("a", model=model(server, protocol, 4))
    for level in ("none", "max"):
        assert (await agent.run("Hi", reasoning=level)).output


@everywhere
async def test_text_streams_up_to_the_cap_with_the_servers_own_counts(server, protocol):
    agent = Agent("a", model=model(server, protocol, 5), instructions="You tell stories.")
    *chunks, end, done = [chunk async for chunk in agent.stream_chunks("Tell a long story.")]
    assert "".join(chunk.content for chunk in chunks if chunk.is_token) == done.content != ""
    assert end.metadata["finish_reason"] == "length"
    assert (done.metadata["output_tokens"], done.metadata["estimated"]) == (5, False)
    assert done.metadata["input_tokens"] > 10


@everywhere
async def test_a_tool_is_called_and_its_result_is_used(server, protocol):
    asked = []

    def get_weather(city: str) -> str:
        """Get the weather in a city."""
        asked.append(city)
        return "rainy"

    agent = Agent("a", model=model(server, protocol, 40), tools=[get_weather], max_steps=3)
    history = [*example("Paris", "a"), *example("Oslo", "b")]
    result = await agent.run("What is the weather in Rome?", history=history)
    assert asked == ["Rome"]
    assert [message.role for message in result.messages] == [
        "user",
        "assistant",
        "tool",
        "assistant",
    ]
    assert "rain" in result.output


@dataclasses.dataclass
class Colour:
    name: Literal["red", "blue"]


@dataclasses.dataclass
class Verdict:
    colour: Colour
    stars: Annotated[int, msgspec.Meta(ge=1, le=5)]
    sure: bool = False


@pytest.mark.parametrize(("server", "protocol"), HONOUR_A_SCHEMA)
async def test_a_schema_is_enforced_at_the_first_try(server, protocol):
    agent = Agent("a", model=model(server, protocol, 80), output_type=Verdict, output_retries=0)
    verdict = (await agent.run("Rate the colour of the sky.")).value
    assert verdict.colour.name in ("red", "blue")


@everywhere
async def test_an_awkward_history_and_a_rich_tool_are_accepted(server, protocol):
    def rate(verdict: Verdict, pair: tuple[int, str], notes: dict[str, int] | None = None) -> str:
        return "noted"

    agent = Agent("a", model=model(server, protocol, 1), tools=[rate])
    assert (await agent.run("Say hello.", history=AWKWARD)).usage.output_tokens == 1


@pytest.mark.parametrize("protocol", COMPATIBLE)
async def test_an_overlong_prompt_is_refused_by_llama(protocol):
    with pytest.raises(ModelError, match=r"smollm2.*400.*context") as caught:
        await Agent("a", model=model("llama", protocol, 1)).run("word " * 5000)
    assert caught.value.code == "context_length"


@pytest.mark.parametrize("protocol", COMPATIBLE)
async def test_a_prompt_that_ollama_would_shorten_is_an_error(protocol):
    agent = Agent("a", model=model("ollama", protocol, 1), tools=[Agent("helper")])
    history = [*example("Oslo", "a"), Message("user", "word " * 1500), Message("assistant", "Ok")]
    with pytest.raises(ModelError, match="OLLAMA_CONTEXT_LENGTH") as caught:
        await agent.run("more " * 600, history=history)
    assert caught.value.code == "context_length"


@everywhere
@pytest.mark.parametrize("name", ["a.pdf", "a.png"])
async def test_a_file_is_never_skipped_in_silence(server, protocol, name):
    file = File(b"%PDF-1.7" if name == "a.pdf" else b"\x89PNG\r\n\x1a\n", "image/png", name=name)
    agent = Agent("a", model=model(server, protocol, 3))
    result = await agent.stream_chunks("Read it.", files=[file]).wait()
    assert getattr(result.error, "code", result.error) == "file"
    assert (await agent.run("Say hello.", history=result.messages)).output


@pytest.mark.parametrize("protocol", COMPATIBLE)
async def test_an_unknown_model_is_refused_by_ollama(protocol):
    with pytest.raises(ModelError, match=r"absent.*404.*not found"):
        await Agent("a", model=model("ollama", protocol, 1, "absent")).run("Hi")


@pytest.mark.parametrize("protocol", COMPATIBLE)
async def test_a_conversation_goes_on_after_a_stop_and_a_cut(protocol):
    stopped = [*example("Paris", "a")[:3], Message("user", "Never mind.")]
    history = [*example("Oslo", "b")[2:], *stopped, Message("system", "Be kind.")]
    agent = Agent("a", model=model("llama", protocol, 1), instructions="Be brief.")
    assert (await agent.run("Say hello.", history=history)).usage.requests == 1


@pytest.mark.parametrize("protocol", COMPATIBLE)
async def test_a_call_that_llama_cuts_at_the_token_limit_is_not_run(protocol):
    def get_weather(city: str = "the default") -> str:
        """Get the weather in a city."""
        asked.append(city)

    asked, history = [], [*example("Paris", "a"), *example("Oslo", "b")]
    agent = Agent("a", model=model("llama", protocol, 20), tools=[get_weather], max_steps=2)
    result = await agent.stream_chunks("What is the weather in Rome?", history=history).wait()
    assert asked == []
    assert "token limit" in result.messages[2].content


@everywhere
async def test_a_text_file_and_a_choice_of_tools_are_accepted(server, protocol):
    def get_weather(city: str) -> str:
        return "rainy"

    settings = {"tools": [get_weather], "tool_choice": "get_weather", "parallel_tools": False}
    agent = Agent("a", model=model(server, protocol, 1), **settings)
    without = (await agent.run("Say hello.")).usage
    usage = (await agent.run("Say hello.", files=[File(b"word " * 50, "text/plain")])).usage
    assert usage.input_tokens > without.input_tokens + 50


@pytest.mark.parametrize("protocol", COMPATIBLE)
async def test_llama_refuses_an_image_for_a_model_that_cannot_see(protocol):
    dot = File.from_url(f"data:image/png;base64,{DOT}", "image/png")
    with pytest.raises(ModelError, match=r"image|multimodal") as caught:
        await Agent("a", model=model("llama", protocol, 1)).run("What is this?", files=[dot])
    assert DOT[:20] not in str(caught.value)


@everywhere
async def test_a_tools_image_does_not_fail_a_model_that_cannot_see(server, protocol):
    dot = File.from_url(f"data:image/png;base64,{DOT}", "image/png")
    history = [
        Message("user", "Take a picture."),
        Message("assistant", tool_calls=[ToolCall("snap", id="call_1")]),
        Message("tool", call_id="call_1", files=[dot]),
    ]
    result = await Agent("a", model=model(server, protocol, 1)).run("Thanks.", history=history)
    assert result.usage.output_tokens > 0
