"""What went wrong in a case, going by the record that was kept outside the journal."""

import itertools
from collections import Counter

from benchmarks.endings.threads.customer import MESSAGE, TASKS
from benchmarks.endings.witness import having

EFFECTS = ("ship 1", "refund 2", "ship 3", "ship 4")


def faults(record, ending):
    if not (ends := having(record, "turns")):
        yield "the conversation never came to its end"
        return
    turns, history = ends[-1]["turns"], ends[-1]["history"]
    yield from _of_turns(record, turns, history, ending)
    yield from _of_effects(record, history, ending)
    for event in having(record, "accepted"):
        yield from _of_message(record, turns, event["accepted"])


def _said(messages):
    return [message["content"] for message in messages if message["role"] == "user"]


def _of_turns(record, turns, history, ending):
    expected = [task for key, task in TASKS.items() if key != "replaced"]
    tasks = [turn["messages"][0]["content"] for turn in turns]
    if [task for task in tasks if task != MESSAGE] != expected:
        yield f"the turns are {tasks}"
    if history["said"] != [text for turn in turns for text in _said(turn["messages"])]:
        yield f"the next turn is given {history['said']}"
    statuses = Counter(turn["status"] for turn in turns)
    allowed = {"stop": ["cancelled"], "kill": [], "shutdown": []}.get(ending, ["failed"])
    if statuses - Counter(completed=len(turns)) - Counter(allowed):
        yield f"the turns have ended as {statuses}"
    for event in having(record, "heard"):
        heard = [text for text in event["heard"] if text != MESSAGE]
        before = list(TASKS.values())[: len(heard)] if TASKS["replaced"] in heard else expected
        if heard != before[: len(heard)]:
            yield f"a request had {heard}"


def _of_effects(record, history, ending):
    effects = Counter(event["effect"] for event in having(record, "effect"))
    if twice := [effect for effect, count in effects.items() if count > 1]:
        yield f"an effect happened twice: {twice}"
    knows = "\n".join(history["knows"])
    for tool, order in map(str.split, effects):
        if f'{tool} with {{"order": {order}}}' not in knows:
            yield f"the next turn does not know of {tool} {order}"
    unapproved = itertools.takewhile(lambda event: "approved" not in event, record)
    if any(event.get("effect") == "refund 2" for event in unapproved):
        yield "a refund was made without a verdict"
    missing = set(EFFECTS) - effects.keys()
    if ending in ("kill", "shutdown") and len(missing) > (ending == "kill"):
        yield f"effects are missing: {missing}"


def _of_message(record, turns, run_id):
    """It is read once, or else handed back. After an answer, that starts the next turn."""
    replaced = [turn for event in having(record, "replaced") for turn in event["replaced"]]
    own = next(turn for turn in [*turns, *replaced[::-1]] if turn["run_id"] == run_id)
    read, unread = (_said(own[key]).count(MESSAGE) for key in ("messages", "unread"))
    if read + unread != 1:
        yield f"the message is read {read} times, and unread {unread} times"
    was_heard = any(MESSAGE in event["heard"] for event in having(record, "heard"))
    if (read or own["status"] == "completed") and not was_heard:
        yield "no model was ever given the message"
    if sum(_said(turn["messages"]).count(MESSAGE) for turn in turns) > 1:
        yield "the thread has the message twice"
