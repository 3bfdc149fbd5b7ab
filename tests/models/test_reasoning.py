"""One setting for reasoning, in each provider's words."""

import json
from pathlib import Path

import pytest

from meshflow import Agent, Message, ToolCall, tool
from meshflow.models import (
    AnthropicMessages,
    Gemini,
    OpenAIChat,
    OpenAIResponses,
    Request,
    ToolSpec,
)
from meshflow.models._names import resolve_model
from tests.models import strict
from tests.models.test_profiles import ok
from tests.models.wire import MODELS, body, protocol_of
from tests.support.fakes import scripted
from tests.support.server import Server, refusal

pytestmark = pytest.mark.anyio

HI = Message("user", "Hi")
LEVELS = ("none", "low", "medium", "high", "max")


def level_in(sent):
    match sent:
        case {"reasoning_effort": level} | {"reasoning": {"effort": level}}:
            return level
        case {"output_config": {"effort": level}} | {"thinking": {"budget_tokens": level}}:
            return level
        case {"thinking": {"type": level}}:
            return level
        case {"generationConfig": {"thinkingConfig": config}}:
            return config.get("thinkingLevel", config.get("thinkingBudget"))
    return "-"


@pytest.mark.parametrize(
    ("name", "expected"),
    {
        "openai:gpt-4.1": "- - - - -",
        "openai:o3": "low low medium high high",
        "openai:gpt-5-mini": "minimal low medium high high",
        "openai:gpt-5-pro": "high high high high high",
        "openai:gpt-5.1": "none low medium high high",
        "openai:gpt-5.4": "none low medium high xhigh",
        "openai:gpt-5.6-luna": "none low medium high max",
        "openai:gpt-6.2-sol": "low low medium high max",
        "anthropic:claude-3-5-haiku": "- - - - -",
        "anthropic:claude-haiku-4-5": "disabled 2048 8192 16384 32768",
        "anthropic:claude-sonnet-4-20250514": "disabled 2048 8192 16384 32768",
        "anthropic:claude-opus-4-7": "disabled low medium high max",
        "anthropic:claude-sonnet-5-5": "between_tools low medium high max",
        "anthropic:claude-sonnet-5-6": "low low medium high max",
        "gemini:gemini-2.0-flash": "- - - - -",
        "gemini:gemini-2.5-flash": "0 2048 8192 24576 24576",
        "gemini:gemini-2.5-pro": "128 2048 8192 24576 24576",
        "gemini:gemini-3-flash-preview": "MINIMAL LOW MEDIUM HIGH HIGH",
        "gemini:gemini-3-pro-preview": "LOW LOW HIGH HIGH HIGH",
        "gemini:gemini-3.1-pro-preview": "LOW LOW MEDIUM HIGH HIGH",
        "gemini:gemini-3.8-flash": "LOW LOW MEDIUM HIGH HIGH",
        "gemini:gemini-4-hydrogen": "LOW LOW MEDIUM HIGH XHIGH",
        "xai:grok-4.3": "none low medium high high",
        "xai:grok-4.5": "low low medium high high",
        "groq:openai/gpt-oss-120b": "low low medium high high",
        "groq:qwen/qwen3-32b": "none default default default default",
        "mistral:mistral-small": "none high high high high",
        "deepseek:deepseek-v4-pro": "disabled low high high max",
        "openrouter:some/model": "none low medium high max",
        "ollama:qwen3": "none low medium high high",
    }.items(),
)
def test_each_level_becomes_the_nearest_that_the_model_has(name, expected):
    model = resolve_model(name)
    assert [str(level_in(body(model, HI, reasoning=each))) for each in LEVELS] == expected.split()
    assert level_in(body(model, HI)) == "-"


def test_summaries_are_asked_for_so_that_they_stream():
    def sent(name, level="low"):
        return body(resolve_model(name), HI, reasoning=level)

    assert sent("openai:gpt-5.4")["reasoning"] == {"effort": "low", "summary": "auto"}
    assert sent("openai-responses:gpt-5.4", "none")["reasoning"] == {"effort": "none"}
    assert sent("anthropic:claude-opus-5")["thinking"]["display"] == "summarized"
    assert sent("gemini:gemini-2.5-pro")["generationConfig"]["thinkingConfig"]["includeThoughts"]
    assert body(OpenAIChat("gpt-5.6"), HI, reasoning="max")["reasoning_effort"] == "xhigh"


async def test_the_run_wins_over_the_agent_and_that_over_the_model():
    with Server(ok) as server:
        model = OpenAIChat("m", base_url=server.url, reasoning=" Low\r\n")
        await Agent("a", model=model).run("Hi")
        await Agent("a", model=model, reasoning="MEDIUM").run("Hi")
        await Agent("a", model=model, reasoning="medium").run("Hi", reasoning="none")
    assert [level_in(each.json) for each in server.requests] == ["low", "medium", "none"]


@pytest.mark.parametrize(
    ("cls", "extra"),
    [
        (OpenAIChat, {"reasoning_effort": "minimal"}),
        (OpenAIResponses, {"reasoning": {"effort": "minimal"}}),
        (AnthropicMessages, {"thinking": {"type": "enabled", "budget_tokens": 1024}}),
        (Gemini, {"generationConfig": {"thinkingConfig": {"thinkingBudget": 7}}}),
    ],
)
def test_extra_body_wins_over_all(cls, extra):
    model = cls("claude-opus-4-6" if cls is AnthropicMessages else "m", extra_body=extra)
    assert body(model, HI, reasoning="high") == body(model, HI)
    assert extra.items() <= body(model, HI).items()


def test_extra_body_that_names_no_level_leaves_it():
    model = OpenAIResponses("gpt-5", extra_body={"reasoning": {"summary": "detailed"}})
    assert body(model, HI, reasoning="low")["reasoning"] == {"effort": "low", "summary": "detailed"}


@pytest.mark.parametrize(
    "make",
    [
        lambda word: Agent("a", reasoning=word),
        lambda word: scripted("a").stream("Hi", reasoning=word),
        lambda word: Request((), reasoning=word),
        *(lambda word, cls=cls: cls("m", reasoning=word) for cls in MODELS.values()),
    ],
)
def test_an_unknown_word_lists_the_five(make):
    with pytest.raises(ValueError, match="one of none, low, medium, high, max; not 'xhigh'"):
        make("xhigh")


@pytest.mark.parametrize(
    ("words", "sent"),
    [
        ("Unsupported value: 'reasoning_effort' does not support 'high'.", ["high", "medium"]),
        ("Unsupported parameter: 'reasoning_effort' is not supported.", ["high", "-"]),
        ("Model m does not support parameter reasoningEffort.", ["high", "-"]),
        ('"tiny" does not support thinking', ["high", "-"]),
    ],
)
async def test_a_level_that_is_refused_gives_way_to_the_next_from_then_on(words, sent):
    with Server(refusal(400, words), ok) as server:
        agent = Agent("a", model=OpenAIChat("m", base_url=server.url), reasoning="high")
        for _ in range(2):
            await agent.run("Hi")
    assert [level_in(each.json) for each in server.requests] == [*sent, sent[-1]]


async def test_a_refusal_that_points_to_responses_costs_no_reasoning(monkeypatch):
    words = "Function tools with reasoning_effort are not supported. Please use /v1/responses."
    with Server(refusal(400, words), ok) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        await Agent("a", model="openai:m", reasoning="high").run("Hi")
    sent = [(protocol_of(each), level_in(each.json)) for each in server.requests]
    assert sent == [("chat", "high"), ("responses", "high")]


async def test_an_account_that_may_have_no_summaries_still_reasons():
    words = "Your organization must be verified to generate reasoning summaries."
    with Server(refusal(400, words), ok) as server:
        await Agent("a", model=OpenAIResponses("m", base_url=server.url)).run("Hi", reasoning="low")
    assert server.requests[1].json["reasoning"] == {"effort": "low"}


async def test_a_deployment_that_refuses_a_budget_is_given_an_effort():
    with Server(refusal(400, '"thinking.type.enabled" is not supported here'), ok) as server:
        model = AnthropicMessages("mine", base_url=server.url, reasoning="high")
        await Agent("a", model=model).run("Hi")
    assert [level_in(each.json) for each in server.requests] == [16384, "high"]


@pytest.mark.parametrize(
    ("cap", "budget", "sent_cap"), [(None, 16384, 24576), (4000, 3000, 4000), (1000, "-", 1000)]
)
def test_a_budget_for_thinking_leaves_room_for_the_answer(cap, budget, sent_cap):
    sent = body(AnthropicMessages("claude-haiku-4-5", max_tokens=cap), HI, reasoning="high")
    assert (level_in(sent), sent["max_tokens"]) == (budget, sent_cap)


def test_what_a_thinking_model_refuses_is_not_sent():
    asked = {"tools": (ToolSpec("f", "", {"type": "object"}),), "tool_choice": "f"}
    sent = body(AnthropicMessages("claude-haiku-4-5", temperature=0), HI, reasoning="low", **asked)
    assert not sent.keys() & {"temperature", "tool_choice"} and "Call f now" in str(sent)
    model = OpenAIResponses("gpt-5.4", temperature=0)
    assert ["temperature" in body(model, HI, reasoning=each) for each in LEVELS[:2]] == [
        True,
        False,
    ]


def test_a_turn_that_another_model_began_is_finished_without_a_budget():
    turn = (
        HI,
        Message("assistant", tool_calls=[ToolCall("f", id="a")]),
        Message("tool", call_id="a"),
    )
    model = AnthropicMessages("claude-haiku-4-5", reasoning="low")
    assert level_in(body(model, *turn)) == "-"
    assert level_in(body(model, *turn, Message("assistant", "Done"), HI)) == 2048


def strictly(request):
    strict.check(request, any_order=False)
    *_, (last, _) = strict.TURNS[protocol_of(request)](request.json)
    return strict.reply(request, "Hi", [] if last == "r" else ["call_0"], thinks=True)


def agent_on(protocol, server):
    model = MODELS[protocol]("m", base_url=server.url, max_retries=0)
    return Agent("a", model=model, tools=[tool(lambda: "seen", name="look")], reasoning="high")


async def test_one_conversation_moves_between_any_two_protocols_without_a_refusal():
    route, history = ["c", "r", "m", "g", "c", "m", "c", "g", "r", "g", "m", "r", "c"], []
    with Server(strictly) as server:
        for letter in route:
            protocol = next(name for name in MODELS if name.startswith(letter))
            result = await agent_on(protocol, server).run("Go", history=history)
            history += (
                Message.from_dict(json.loads(json.dumps(m.to_dict()))) for m in result.messages
            )
    assert len(server.requests) == 2 * len(route)
    assert "-" not in [level_in(each.json) for each in server.requests]
    last_on_gemini = [each for each in server.requests if protocol_of(each) == "gemini"][-1]
    assert str(last_on_gemini.json).count(strict.GEMINI_SIGNATURE) == 5


@pytest.mark.parametrize("protocol", MODELS)
async def test_messages_of_the_first_release_go_on_over_any_protocol(protocol):
    lines = (Path(__file__).parents[1] / "formats/messages-1.jsonl").read_bytes().splitlines()
    history = [Message.from_dict(json.loads(line)) for line in lines]
    with Server(strictly) as server:
        assert (await agent_on(protocol, server).run("Go", history=history)).output == "Hi"
    assert len(server.requests) == 2


async def test_a_request_that_thinks_changes_nothing_for_the_next():
    asked = {"tools": (ToolSpec("f", "", {"type": "object"}),), "tool_choice": "f"}
    with Server(ok) as server:
        model = AnthropicMessages("claude-sonnet-4-6", base_url=server.url)
        await Agent("a", model=model).run("Hi", reasoning="low")
    assert body(model, HI, **asked)["tool_choice"] == {"type": "tool", "name": "f"}


def test_claudes_effort_and_cap_in_extra_body_are_heeded():
    model = AnthropicMessages("claude-opus-4-7", extra_body={"output_config": {"effort": "max"}})
    sent = body(model, HI, reasoning="none")
    assert (sent["thinking"]["type"], level_in(sent)) == ("adaptive", "max")
    model = AnthropicMessages("claude-haiku-4-5", extra_body={"max_tokens": 4000})
    assert level_in(body(model, HI, reasoning="high")) == 3000
