"""`tool_choice` and `parallel_tools`, on all three protocols."""

import attrs
import pytest

from meshflow import Agent, Message, ModelError, tool
from meshflow.middleware import Middleware
from meshflow.models import AnthropicMessages, OpenAIChat
from tests.models import strict
from tests.models.test_anthropic_messages import searching
from tests.models.wire import COMPATIBLE, body
from tests.support.server import Response, Server, refusal

pytestmark = pytest.mark.anyio
everywhere = pytest.mark.parametrize("protocol", COMPATIBLE)

LOOK = tool(lambda: "seen", name="look")
ONE_CALL = {
    "chat": {"parallel_tool_calls": False},
    "responses": {"parallel_tool_calls": False},
    "messages": {"tool_choice": {"type": "auto", "disable_parallel_tool_use": True}},
}


def calls(request):
    return strict.reply(request, "", ["a"])


def answers(request):
    return strict.reply(request, "Hi", [])


def choices(server):
    fields = ("tool_choice", "parallel_tool_calls")
    return [{name: r.json[name] for name in fields if name in r.json} for r in server.requests]


@pytest.mark.parametrize(
    ("protocol", "provider", "choice", "sent"),
    [
        ("chat", None, "required", "required"),
        ("chat", "mistral", "required", "any"),
        ("chat", None, "look", {"type": "function", "function": {"name": "look"}}),
        ("responses", None, "required", "required"),
        ("responses", None, "look", {"type": "function", "name": "look"}),
        ("messages", None, "required", {"type": "any"}),
        ("messages", None, "look", {"type": "tool", "name": "look"}),
    ],
)
async def test_the_choice_is_in_the_first_request_only(protocol, provider, choice, sent):
    with Server(calls, answers) as server:
        model = COMPATIBLE[protocol]("m", provider=provider, base_url=server.url)
        await Agent("a", model=model, tools=[LOOK], tool_choice=choice).run("Go")
    assert choices(server) == [{"tool_choice": sent}, {}]


@everywhere
async def test_a_renamed_tool_is_chosen_by_the_name_that_the_server_knows(protocol):
    with Server(answers) as server:
        model, tools = COMPATIBLE[protocol]("m", base_url=server.url), [Agent("météo du jour")]
        await Agent("a", model=model, tools=tools, tool_choice="météo du jour").run("Go")
    [offered], chosen = (server.requests[0].json[name] for name in ("tools", "tool_choice"))
    name = offered.get("function", offered)["name"]
    assert name.isascii() and chosen.get("function", chosen)["name"] == name


@everywhere
async def test_every_request_with_tools_asks_for_one_call_at_a_time(protocol):
    with Server(calls, answers) as server:
        model = COMPATIBLE[protocol]("m", base_url=server.url)
        for tools in ([LOOK], []):
            await Agent("a", model=model, tools=tools, parallel_tools=False).run("Go")
    assert choices(server) == [ONE_CALL[protocol], ONE_CALL[protocol], {}]


@everywhere
async def test_a_server_that_refuses_the_parallel_field_is_not_sent_it_again(protocol):
    field = "disable_parallel_tool_use" if protocol == "messages" else "parallel_tool_calls"
    with Server(refusal(400, f"Unsupported parameter: '{field}'"), calls, answers) as server:
        model = COMPATIBLE[protocol]("m", base_url=server.url, max_retries=0)
        await Agent("a", model=model, tools=[LOOK], parallel_tools=False).run("Go")
    assert choices(server) == [ONE_CALL[protocol], {}, {}]


@everywhere
@pytest.mark.parametrize(
    "said",
    [
        "Thinking mode does not support this tool_choice",
        "tool_choice specified is incompatible with thinking enabled",
        'tool_choice: type "tool" and "any" are not supported for this model.',
    ],
)
async def test_a_refused_choice_is_asked_for_in_the_prompt(protocol, said):
    with Server(refusal(400, said), answers) as server:
        model = COMPATIBLE[protocol]("m", base_url=server.url)
        await Agent("a", model=model, tools=[LOOK], tool_choice="look").run("Go")
    assert choices(server)[1:] == [{}] and "Call look now" in str(server.requests[1].json)


@pytest.mark.parametrize(
    ("name", "is_forced"),
    [
        ("claude-sonnet-4-20250514", True),
        ("claude-3-7-sonnet", True),
        ("claude-opus-5", True),
        ("claude-opus-5-5", False),
        ("anthropic/claude-sonnet-5.6", False),
        ("claude-haiku-6", False),
    ],
)
async def test_newer_claudes_are_asked_in_the_prompt_and_keep_their_thinking(name, is_forced):
    def thinks(request):
        return strict.reply(request, "", ["a"], thinks=True)

    with Server(thinks, answers) as server:
        model = AnthropicMessages(name, base_url=server.url)
        await Agent("a", model=model, tools=[LOOK], tool_choice="required").run("Go")
    first, second = (str(each.json) for each in server.requests)
    assert ("tool_choice" in first, "one of your tools" in first) == (is_forced, not is_forced)
    assert "signature" in second


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"tools": ()}, "'required'.*are: none"), ({"tool_choice": "lok"}, "'lok'.*are: look")],
)
async def test_a_choice_that_no_tool_can_meet_fails_before_the_request(change, cause):
    class Change(Middleware):
        async def model(self, ctx, request, emit, proceed):
            return await proceed(attrs.evolve(request, **change), emit)

    with Server(answers) as server:
        model = OpenAIChat("m", base_url=server.url)
        agent = Agent("a", model=model, tools=[LOOK], tool_choice="required")
        with pytest.raises(ModelError, match=cause):
            await agent.run("Go", middleware=[Change()])
    assert server.connections == 0


async def test_a_choice_goes_with_adaptive_thinking_but_not_with_a_budget_for_it():
    def thinker(choice, **thinking):
        model = AnthropicMessages("m", base_url=server.url, extra_body={"thinking": thinking})
        return Agent("a", model=model, tools=[LOOK], tool_choice=choice, parallel_tools=False)

    with Server(answers) as server:
        await thinker("look", type="enabled", budget_tokens=1024).run("Go")
        await thinker(None, type="enabled", budget_tokens=1024).run("Go")
        await thinker("look", type="adaptive").run("Go")
    assert [each["tool_choice"]["type"] for each in choices(server)] == ["auto", "auto", "tool"]
    assert "Call look now" in str(server.requests[0].json)


async def test_a_resumed_turn_is_not_forced_again():
    with Server(Response(searching("s")), answers) as server:
        model = AnthropicMessages("m", base_url=server.url)
        agent = Agent("a", model=model, tools=[LOOK], tool_choice="required", parallel_tools=False)
        await agent.run("Go")
    forced = {"tool_choice": {"type": "any", "disable_parallel_tool_use": True}}
    assert choices(server) == [forced, ONE_CALL["messages"]]


def test_extra_body_can_remove_the_choice():
    model = OpenAIChat("m", base_url="http://127.0.0.1/v1", extra_body={"tool_choice": None})
    sent = body(model, Message("user", "Go"), tools=(LOOK.spec,), tool_choice="look")
    assert "tool_choice" not in sent
