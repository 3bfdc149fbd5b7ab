"""Whatever history meshflow has produced, a strict server takes the request that is made of it."""

import collections
import random

import pytest

from meshflow import (
    Agent,
    GroupChat,
    GroupChatManager,
    MeshflowError,
    Message,
    ModelError,
    Team,
    ToolCall,
    tool,
)
from meshflow.models import AnthropicMessages, Fallback, OpenAIChat, OpenAIResponses
from tests.models import strict
from tests.models.wire import MODELS, body
from tests.support.server import Server, refusal

LOOK = tool(lambda: "seen", name="look")


def explode():
    raise OSError("the tool broke")


NODES = [
    Agent("plain"),
    Agent("ruled", instructions="Be brief.", tools=[LOOK], max_steps=3),
    Agent("fragile", tools=[tool(explode, name="look")]),
    Agent("typed", output_type=int, tools=[LOOK], max_steps=2),
    GroupChatManager(GroupChat([Agent("x", tools=[LOOK], max_steps=2), Agent("y")], max_turns=3)),
    Team([Agent("p"), Agent("q", instructions="Check it.")]),
]
PROVIDERS = {
    "chat": [None, None, "openai", "mistral", "deepseek", "gemini"],
    "responses": [None, None, "openai"],
    "messages": [None, None, "anthropic"],
    "gemini": [None, "vertex"],
}
IDS = ["call_0", "call_0", "functions.look:1", "x" * 70, "Abc123xyz"]


def at_random(seed, faults):
    """The model's name says whose rules apply."""

    def respond(request):
        try:
            strict.check(request, any_order=request.json.get("model") in ("openai", "anthropic"))
        except AssertionError as error:
            faults.append((seed, error, request.json))
        rng = random.Random(f"{seed} {len(str(request.json))}")
        if rng.random() < 0.08:
            return refusal(503)
        return strict.reply(
            request,
            rng.choice(["", "", " ", "Hi", "12"]),
            rng.sample(IDS, rng.choice([0, 0, 1, 2])),
            thinks=rng.random() < 0.5,
            ending=rng.choice(["stop"] * 6 + ["length", "cut"]),
        )

    return respond


def some_model(rng, url):
    protocol = rng.choice(list(MODELS))
    provider = rng.choice(PROVIDERS[protocol])
    settings = {"base_url": url, "api_key": "", "max_retries": 0}
    reasoning = rng.choice([None, "none", "high"])
    return MODELS[protocol](provider or "m", provider=provider, reasoning=reasoning, **settings)


@pytest.mark.slow
@pytest.mark.anyio
async def test_any_history_of_our_own_makes_a_valid_request():
    faults, statuses, openings = [], collections.Counter(), collections.Counter()
    for seed in range(40):
        rng, history = random.Random(seed), []
        with Server(at_random(seed, faults)) as server:
            for _ in range(6):
                model = Fallback(*(some_model(rng, server.url) for _ in range(rng.choice([1, 2]))))
                node, last = rng.choice(NODES), rng.choice([rng.randrange(12), 999])
                async with node.stream_chunks("Go", history=history, model=model) as stream:
                    async for _ in stream:
                        if (last := last - 1) < 0:
                            break
                assert isinstance(stream.result.error, MeshflowError | OSError | None)
                assert strict.STALE not in str(stream.result.error)
                statuses[stream.result.status] += 1
                history += stream.result.messages
                if rng.random() < 0.4:
                    history = history[rng.randrange(len(history) + 1) :]
                openings.update(message.role for message in history[:1])
                if rng.random() < 0.1:
                    history = [*history, Message("system", "Mind this.")]
    assert faults == []
    assert min(statuses[each] for each in ("completed", "failed", "cancelled")) > 20
    assert min(openings[role] for role in ("user", "assistant", "tool")) > 5


def said(*messages, **settings):
    model = OpenAIChat("m", base_url="http://127.0.0.1/v1", **settings)
    return [(each["role"], each["content"]) for each in body(model, *messages)["messages"]]


ONE, TWO = Message("user", "One"), Message("user", "Two")
ASKS = Message("assistant", tool_calls=[ToolCall("f", id="a")])
RESULT = Message("tool", "seen", call_id="a")


def test_turns_of_one_role_are_merged_and_a_result_is_bridged_to_the_user():
    assert said(ONE, Message("assistant", ""), TWO) == [("user", "One\n\nTwo")]
    chat = [Message("assistant", text, sender=text) for text in "xy"]
    assert said(ONE, *chat, TWO)[1:] == [("assistant", "x\n\ny"), ("user", "Two")]
    assert said(ONE, ASKS, RESULT, TWO)[3:] == [("assistant", "(interrupted)"), ("user", "Two")]


def test_a_reply_with_opaque_data_is_not_merged_with_its_neighbour():
    signed = Message("assistant", "x", opaque={"openai-chat:127.0.0.1": {"reasoning_details": [1]}})
    sent = said(ONE, signed, Message("assistant", "y"), TWO)
    assert sent[1:4] == [("assistant", "x"), ("user", "Continue."), ("assistant", "y")]


def test_system_messages_are_joined_into_one_that_comes_first():
    messages = Message("system", "A"), ONE, Message("system", "B"), TWO
    assert said(*messages) == [("system", "A\n\nB"), ("user", "One\n\nTwo")]
    assert said(*messages, provider="openai") == [(m.role, m.content) for m in messages]


@pytest.mark.parametrize("provider", [None, "openai"])
def test_a_result_without_its_call_is_left_out_and_a_call_without_its_result_gets_one(provider):
    sent = said(RESULT, Message("assistant", "Seen."), TWO, provider=provider)
    assert [role for role, _ in sent] == ["user", "assistant", "user"][bool(provider) :]
    assert said(ONE, ASKS, provider=provider)[2] == (
        "tool",
        "Error: The call was interrupted, and has no result. It may have had some effect.",
    )
    assert said(ONE, ASKS, TWO, RESULT, provider=provider)[2] == ("tool", "seen")


@pytest.mark.anyio
async def test_thinking_of_another_conversation_is_dropped_once_and_new_thinking_is_kept():
    def respond(request):
        is_result = isinstance(request.json["messages"][-1]["content"], list)
        return strict.reply(request, "Hi", [] if is_result else ["a"], thinks=True)

    def thoughts(request):
        return str(request.json).count("'signature'")

    with Server(respond) as server:
        model = AnthropicMessages("m", base_url=server.url)
        first, second = (Agent(n, model=model, instructions=n, tools=[LOOK]) for n in "ab")
        history = (await first.run("Go")).messages
        history += (await second.run("Go", history=history)).messages
        stored = [Message.from_dict(message.to_dict()) for message in history]
        await second.run("Go", history=stored)
        await first.run("Anew")
    assert list(map(thoughts, server.requests)) == [0, 1, 2, 0, 1, 2, 3, 0, 1]


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("cls", "cause", "mark"),
    [
        (OpenAIResponses, "The encrypted content for item rs_1 could not be verified.", "'E'"),
        (OpenAIChat, "Corrupted thought signature.", "'Hm'"),
    ],
)
async def test_reasoning_that_another_protocol_refuses_is_dropped_too(cls, cause, mark):
    def respond(request):
        if mark in str(request.json):
            return refusal(400, cause)
        return strict.reply(request, "Hi", ["a"] * (len(server.requests) == 1), thinks=True)

    with Server(respond) as server:
        result = await Agent("a", model=cls("m", base_url=server.url), tools=[LOOK]).run("Go")
    assert (result.status, result.usage.requests) == ("completed", 3)


@pytest.mark.anyio
async def test_a_refusal_that_dropping_reasoning_cannot_cure_is_not_repeated():
    with Server(refusal(400, strict.STALE)) as server, pytest.raises(ModelError, match="bound"):
        await Agent("a", model=AnthropicMessages("m", base_url=server.url)).run("Go")
    assert len(server.requests) == 1
