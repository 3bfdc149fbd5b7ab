"""What went wrong in a case, going by the record that was kept outside the journal."""

import re
from collections import Counter

from benchmarks.endings.model import EFFECTS
from benchmarks.endings.witness import having


def points_of(record):
    return sorted({event["point"] for event in having(record, "point")})


def outcome(record):
    if not any(event["ends"] for event in having(record, "point")):
        return "missed"
    if any(event["error"] == "RunChanged" for event in having(record, "error")):
        return "RunChanged"
    return next((event["summary"]["status"] for event in having(record, "summary")), "resumed")


def faults(case, record, unbroken):
    """In words. `unbroken` has the record of a run without an ending, for each version."""
    is_deployed = outcome(record) == "resumed" and case.deploy
    expected = unbroken[case.deploy if is_deployed else ""]
    thaw = next((n for n, event in enumerate(record) if "thawed" in event), len(record))
    yield from _done_again(case, record[:thaw])
    yield from _steps_repeated(case, record, thaw)
    if not case.deploy:
        yield from _disagreements(case, record)
        yield from _unknown_effects(record)

    last, wanted = ((having(each, "status") or [{}])[-1] for each in (record, expected))
    if last.get("status") != "partial" or last["result"] != wanted["result"]:
        yield f"the retry ended with {last.get('status')}: {last.get('result')}"
        return
    requests = having(record, "request")
    told = {event["stage"] for event in requests if event["interrupted"]}
    if twice := _effects(record) - _effects(expected):
        yield f"an effect happened twice: {twice}"
    if missing := [each for each in _effects(expected) - _effects(record) if each[1] not in told]:
        yield f"an effect is missing, and the model was not told: {missing}"
    steps, wanted_steps = ({e["step"] for e in having(each, "step")} for each in (record, expected))
    if {step for step in steps ^ wanted_steps if not step.startswith("book")}:
        yield f"other steps were made: {steps ^ wanted_steps}"
    yield from _wrong_bills(record, len(requests), last["total"])


def _effects(events):
    # Repeats of an idempotent call are one effect if they have one key.
    done = {(e["effect"], e["stage"], e.get("key", id(e))) for e in having(events, "effect")}
    return Counter(each[:2] for each in done)


def _done_again(case, record):
    work = having(record, "stage")
    for event in work:
        earlier = [each for each in work if each["attempt"] < event["attempt"]]
        if any(event.get("request") in each.get("uses", ()) for each in earlier):
            yield f"a reply that had been used was asked for again: {event}"
        if not case.deploy and any(each["stage"] > event["stage"] for each in earlier):
            yield f"a stage was done again after a later one: {event}"
    for key in ("order", "winners"):
        if len({tuple(event[key]) for event in having(record, key)}) > 1:
            yield f"the flow's calls returned in another order: {having(record, key)}"


def _steps_repeated(case, record, thaw):
    """A step that is interrupted runs again, and so may one whose owner froze as it began."""
    passed = set()
    for position, event in enumerate(record):
        is_excused = position > thaw and not case.point.startswith("before the step")
        if event.get("step") in passed and not is_excused:
            yield f"a step that had returned ran again: {event}"
        passed.update([event["passed"]] if "passed" in event else [])
    if len({e["step"] for e in having(record, "step") if e["step"].startswith("book")}) > 1:
        yield "both airlines were booked"


def _disagreements(case, record):
    """Between `on_end`, `GET /runs/{id}` and the stream."""
    if not (endings := having(record, "summary")):
        yield "the served run never ended"
        return
    retries = {event["attempt"] for event in having(record, "status")}
    reports = [event for event in having(record, "told") if event["attempt"] not in retries]
    finals = [event for event in reports if event["told"][0] != "paused"]
    if not finals or any(event["told"][2] for event in reports if event not in finals):
        yield f"on_end got no ending, or a pause with messages: {[e['told'] for e in reports]}"
        return
    for ending in endings:
        summary, stream, done = ending["summary"], ending["stream"], ending["stream"]["done"]
        served = [summary["status"], summary["output"], [m["content"] for m in summary["messages"]]]
        if any(event["told"] != served for event in finals):
            yield f"on_end got {[event['told'] for event in finals]}, and GET says {served}"
        streamed = [
            done["metadata"].get("status"),
            done["content"],
            done["metadata"].get("outputs"),
        ]
        if not stream["is_valid"] or streamed != [*served[:2], finals[-1]["outputs"]]:
            yield f"the stream is broken, or ends with {streamed} and not as {finals[-1]}"
        # A process that was frozen just before its `on_end` of a pause makes that call once thawed.
        last = (finals if case.ending == "freeze" else reports)[-1]
        totals = {summary["usage"]["requests"], done["metadata"]["requests"], last["total"]}
        if len(totals) > 1:
            yield f"the last on_end, GET and the stream count {totals} requests"
        history = summary.get("transcript", summary["messages"])
        returned = re.findall(r"(?m)^(\w+) returned: ", "\n".join(m["content"] for m in history))
        if any(returned.count(tool) != stream["returned"].count(tool) for tool in EFFECTS):
            yield f"the stream has results of {stream['returned']}, and the messages of {returned}"
    allowed = {"stop": "cancelled", "stop after a kill": "cancelled", "fail": "failed"}
    if summary["status"] not in ("partial", allowed.get(case.ending)):
        yield f"it ended as {summary['status']}"


def _unknown_effects(record):
    retries = {event["attempt"] for event in having(record, "status")}
    happened = set(_effects([event for event in record if event["attempt"] not in retries]))
    for event in having(record, "knows") or [{"knows": []}]:
        if unknown := happened - set(map(tuple, event["knows"])):
            yield f"the next turn does not know of {unknown}"


def _wrong_bills(record, seen, total):
    # A request is counted from just before it is sent, so a few may never have arrived.
    if not seen <= total <= seen + 4:
        yield f"{total} requests were counted, and the server saw {seen}"
    # A process that is killed or replaced after `on_end` has not recorded that.
    bills, ended = (
        having(record, "bill"),
        {e["attempt"] for e in having(record, "point") if e["ends"]},
    )
    unrecorded = sum(event["bill"] for event in bills if event["attempt"] in ended)
    if sum(event["bill"] for event in bills) - total not in (0, unrecorded):
        yield f"of {total} requests, on_end was told of {[event['bill'] for event in bills]}"
