"""How a run ends, by table. No event loop is involved."""

import pytest

from meshflow import Usage
from meshflow._data.chunks import error_chunk
from meshflow._engine.ending import Ending


def play(events):
    """Each event is a verb and perhaps a name. Failures of one name are one exception."""
    ending, sent, errors = Ending("run"), [], {}
    for event in events.split(", "):
        verb, _, name = event.partition(" ")
        error = errors.setdefault(name, OSError(name))
        match verb:
            case "cancel":
                ending.stopped(name)
            case "stop":
                ending.stopped(error)
            case "timeout":
                ending.timed_out(error)
            case "open-node" | "flow" | "cleanup":
                chunk = error_chunk(name, "OSError", "n", Usage(), node_id=int(verb != "flow"))
                stopping, cancelled = ending.cause is not None, verb == "cleanup"
                sent += ending.node_failed(
                    error, chunk, stopping=stopping, scope_cancelled=cancelled
                )
            case "go-on":
                sent += ending.went_on()
            case "answer":
                ending.root_answered()
            case "raise":
                ending.root_failed(error)
            case "hook":
                ending.hook_failed(error)
            case "end":
                sent += ending.conclude(Usage())
            case _:
                pytest.fail(event)
    return ending, sent


# Events; then the status, the fatal error, and the `error` chunks. A star marks one that closes
# its node.
TABLE = [
    ("answer, end", "completed", None, ""),
    ("answer, cancel late, end", "completed", None, ""),
    ("open-node a, answer, end", "partial", None, "a*"),
    ("flow a, go-on, open-node b, answer, end", "partial", None, "a, b*"),
    ("flow a, open-node b, answer, end", "partial", None, "a, b*"),
    ("cleanup a, answer, end", "partial", None, "a"),
    ("open-node a, raise a, end", "failed", "a", "a*"),
    ("flow a, raise a, end", "failed", "a", "a"),
    ("open-node a, open-node b, raise b, end", "failed", "b", "a*, b*"),
    ("open-node a, cleanup b, raise a, end", "failed", "a", "a*, b*"),
    ("cleanup b, flow a, raise a, end", "failed", "a", "a, b"),
    ("open-node a, cancel left, raise a, end", "failed", "a", "a*"),
    ("cancel, end", "cancelled", None, "cancelled"),
    ("cancel first, cancel second, end", "cancelled", None, "cancelled: first"),
    ("cancel left, answer, end", "cancelled", None, "cancelled: left"),
    ("cancel left, stop budget, end", "cancelled", None, "cancelled: left"),
    ("cancel, cleanup a, raise a, end", "cancelled", None, "cancelled, a"),
    ("open-node a, cancel, cleanup b, raise b, end", "cancelled", None, "a*, cancelled, b"),
    ("stop budget, end", "failed", "budget", "budget"),
    ("stop budget, raise budget, end", "failed", "budget", "budget"),
    ("answer, stop resource, end", "failed", "resource", "resource"),
    ("open-node a, timeout t, end", "failed", "t", "a*, t"),
    ("timeout t, cleanup a, raise a, end", "failed", "t", "t, a"),
    ("cancel left, timeout t, end", "failed", "t", "t"),
    ("hook h, stop h, end", "failed", "h", "h"),
    ("cancel, hook h, stop h, end", "failed", "h", "cancelled, h"),
    ("answer, end, hook h, end", "failed", "h", "h"),
    ("answer, end, hook h, end, hook i, end, end", "failed", "h", "h, i"),
    ("open-node a, raise a, end, hook h, end", "failed", "a", "a*, h"),
    ("open-node a, answer, end, hook a, end", "failed", "a", "a*"),
]


@pytest.mark.parametrize(("events", "status", "fatal", "chunks"), TABLE, ids=[r[0] for r in TABLE])
def test_the_status_the_fatal_error_and_the_order_of_errors(events, status, fatal, chunks):
    ending, sent = play(events)
    assert (ending.status, ending.fatal_error and str(ending.fatal_error)) == (status, fatal)
    assert ", ".join(chunk.content + "*" * chunk.node_id for chunk in sent) == chunks
    failures = [chunk.content for chunk in sent if chunk.metadata["type"] != "Cancelled"]
    assert sorted(map(str, ending.failures)) == sorted(failures)
    assert [str(ending.first_error)] == failures[:1] or (ending.first_error, failures) == (None, [])


def test_a_failure_outside_an_open_node_waits_until_the_run_goes_on():
    assert play("flow a")[1] == []
    assert [chunk.content for chunk in play("flow a, go-on")[1]] == ["a"]
