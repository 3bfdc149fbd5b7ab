"""What went wrong in a case, going by the record that was kept outside the journal."""

import itertools
from collections import Counter

from benchmarks.endings.background.team import STARTS
from benchmarks.endings.threads.customer import MESSAGE
from benchmarks.endings.witness import having


def faults(record, ending):
    if not (ends := having(record, "turns")):
        yield "the run never came to its end"
        return
    (summary,), stream = ends[-1]["turns"], ends[-1]["stream"]
    messages = summary.get("transcript", summary["messages"])
    if summary["status"] == "completed":
        if summary["output"] != "I have: " + " ".join(sorted(STARTS)):
            yield f"it answered {summary['output']!r}"
    elif summary["status"] != "cancelled" or not ending.startswith("stop"):
        yield f"it ended as {summary['status']}"
    yield from _of_requests(having(record, "conversation"))
    yield from _of_results(messages, stream)
    yield from _of_effects(record, summary, messages, ending)
    if having(record, "accepted"):
        yield from _of_message(record, summary)


def _of_requests(requests):
    asked, settled = [], []
    for request in requests:
        conversation, replies = request["conversation"], request["replies"]
        if conversation[: len(settled)] != settled:
            yield "a request has another conversation than the one before it"
        if any(conversation[:at] not in asked for at in replies):
            yield "a reply follows another conversation than the one that it answered"
        asked.append(conversation)
        settled = conversation[: max(replies, default=0) + 1]


def _of_results(messages, stream):
    started = [m["call_id"] for m in messages if "has started in the background" in m["content"]]
    ended = [m["call_id"] for m in messages if m["role"] == "user" and m["call_id"]]
    if sorted(started) != sorted(ended):
        yield f"{len(started)} calls started, and {len(ended)} have a result"
    if stream is None or any(stream.count(call_id) != 1 for call_id in started):
        yield "the stream is broken, or lacks a call's one result"


def _of_effects(record, summary, messages, ending):
    effects = Counter(event["effect"] for event in having(record, "effect"))
    if twice := [effect for effect, count in effects.items() if count > 1]:
        yield f"an effect happened twice: {twice}"
    known = {call["name"] for message in messages for call in message["tool_calls"]}
    text = "\n".join(message["content"] for message in messages)
    if unknown := [name for name in effects if name not in known and f"called {name} " not in text]:
        yield f"the next turn does not know of {unknown}"
    if summary["status"] == "completed" and "interrupted" not in text and len(effects) < 3:
        yield f"an effect is missing, and nobody was told: {effects}"
    unapproved = itertools.takewhile(lambda event: "approved" not in event, record)
    if any(event.get("effect") == "pay" for event in unapproved):
        yield "a payment was made without a verdict"
    stopped = set()
    for event in record:
        stopped.update(event.get("has_stopped", ()))
        if event.get("began") in stopped:
            yield f"{event['began']} began again after it had been stopped"


def _of_message(record, summary):
    read, unread = (
        [message["content"] for message in summary.get(key, ())].count(MESSAGE)
        for key in ("messages", "unread")
    )
    if read + unread != 1:
        yield f"the message is read {read} times, and unread {unread} times"
    if read and not any(MESSAGE in event["heard"] for event in having(record, "heard")):
        yield "the chief was never given the message"
