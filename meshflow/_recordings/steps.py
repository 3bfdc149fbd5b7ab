"""A recording's steps, read with none of the user's code."""

from __future__ import annotations

import json
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import attrs

from meshflow._data.marks import shown_call, shown_message
from meshflow._data.messages import Message
from meshflow._data.usage import NO_USAGE, Usage
from meshflow._journal.encoding import load
from meshflow._journal.rows import RUN_NODE, Key
from meshflow._recordings.document import Document, joined
from meshflow._recordings.timeline import Timeline
from meshflow._replay.contents import BEGAN_AT, SAVED_AT
from meshflow._replay.exceptions import describe_saved
from meshflow._replay.saved_run import SavedNode, SavedReply, SavedTool, branches_in


@attrs.frozen(kw_only=True)
class RecordedStep:
    """One step of a recorded run. What the journal does not know is `None`.

    Args:
        address: Where it stands in the run's tree, such as `member 1 / reply 2 / call 0`.
        kind: `model`, `tool`, `step` for a `ctx.step`, or `ask` for a Flow's question.
        name: That of the model, the tool or the function.
        node_name: That of the agent or the Flow whose step it is.
        started: When it began, in seconds as `time.time()` gives them.
        duration_s: How long it took. It is `None` too if the step never ended.
        usage: What its requests used, without those of the steps beneath it.
        input: For a model, what was new to its agent: the task, results and messages. For a tool,
            its arguments as JSON.
        output: The reply's text, the tool's result, or the value as JSON. It is `None` too if the
            step never ended.
        failure: Why it failed or was refused, or else nothing.
    """

    address: str
    kind: str
    name: str
    node_name: str
    started: float | None
    duration_s: float | None
    usage: Usage | None
    input: str | None
    output: str | None
    failure: str = ""

    def to_dict(self) -> dict[str, Any]:
        """As the command and a server give it."""
        return attrs.asdict(self, recurse=False) | {"usage": self.usage and self.usage.to_dict()}


class Heading(NamedTuple):
    """A node in the tree."""

    address: str
    name: str


@attrs.frozen
class Placed:
    """A step with its place in the tree, the key of its entry, and the moment at which it began."""

    step: RecordedStep
    above: tuple[Heading, ...]
    key: Key
    began: float
    tool: SavedTool | None = None


@attrs.frozen
class _Place:
    node: SavedNode
    above: tuple[Heading, ...]
    failures: Mapping[str, str] = attrs.Factory(dict)
    """By their names, these agents have made a node above fail."""

    @property
    def failure(self) -> str:
        """What ended the node's unfinished steps, if the run went on from that."""
        return _failure_of(self.node) or self.failures.get(self.node.name, "")


class StepReader:
    """With `as_shown`, a call is as readers got it, and lacks the steps that a guard covers."""

    def __init__(self, document: Document, *, as_shown: bool = False) -> None:
        self.timeline = Timeline(document)
        self.document = document
        self._as_shown = as_shown
        self._requests = defaultdict[Key, list[tuple[Key, Any]]](list)
        """These are the `usage` entries of each step, by its node and its key."""
        self._functions = defaultdict[int, list[str]](list)
        """These are the keys of each node's `ctx.step`s that have made requests."""
        self._unplaced = defaultdict[int, list[Any]](list)
        """The first release did not save for which step a node had made these requests."""
        self._unplaced_nested: set[int] = set()
        """Nor did it for those that some code beneath these nodes had made."""
        usages = (item for item in document.claim.entries.items() if item[0][1].startswith("usage"))
        for key, entry in sorted(usages, key=lambda item: _number_of(item[0][1])):
            if "step" in entry:
                self._requests[key[0], entry["step"]].append((key, entry))
                self._functions[key[0]] += [entry["step"]] * ("function" in entry)
            elif SAVED_AT not in entry and entry.get("nested"):
                self._unplaced_nested.add(key[0])
            elif SAVED_AT not in entry:
                self._unplaced[key[0]].append(entry)
        self.in_tree: list[Placed] = []
        """Each comes before those beneath it."""
        for number in document.contents.children(RUN_NODE):
            root = SavedNode(document.contents, number, document.claim.name)
            self.in_tree += self._node(_Place(root, (Heading("", root.name),)))
        self.in_tree += list(self._failed_function())
        self.in_order = sorted(self.in_tree, key=lambda placed: placed.began)

    def _failed_function(self) -> Iterator[Placed]:
        """A `ctx.step` that has ended its run has no entry, since a resume tries it again."""
        data, failed = self.document.data, self.document.data["failed_step"] or {}
        addresses = (placed.step.address for placed in self.in_tree)
        if "name" in failed and failed["address"] not in addresses:
            step = RecordedStep(
                **{key: failed.get(key, "") for key in ("address", "name", "node_name", "input")},
                started=failed.get(BEGAN_AT),
                duration_s=None,
                kind="step",
                usage=NO_USAGE,
                output=None,
                failure=data["error"],
            )
            yield Placed(step, (Heading("", data["name"]),), (RUN_NODE, ""), math.inf)

    def _node(self, place: _Place) -> Iterator[Placed]:
        node, contents = place.node, self.document.contents
        children = [node.child(number) for number in contents.children(node.number)]
        for child in children:
            if not child.keys[0].startswith("reply "):
                yield from self._child(place, child)
        for key in dict.fromkeys(self._functions[node.number]):
            if not (contents.at(node.number, (key,)) or self._as_shown):
                yield from self._unfinished(place, key, None)
        news, replies = [self.document.inputs.get(node.number)], list(node.replies())
        untimed = sum(SAVED_AT not in reply.entry for reply in replies)
        results = {tool.request.id: tool for reply in replies for tool in reply.tools}
        for number, reply in enumerate([*replies, None], 1):
            key = f"reply {number}"
            read = (node.get(f"{key} / results") or {}).get("read", ())
            news += (self._text(results[call_id].message) for call_id in read)
            news += (message.content for message in node.read_for(key).values())
            text = None if None in news else "\n\n".join(filter(None, news))
            if reply is None:
                yield from self._unfinished(place, key, text)
                break
            yield self._reply(place, key, reply, text, untimed)
            for tool in reply.tools:
                yield from self._tool(place, tool)
            news = [self._text(tool.message) for tool in reply.tools if not tool.is_started]
            news.append(reply.correction or "")

    def _child(self, place: _Place, child: SavedNode) -> Iterator[Placed]:
        entry, address = child.entry, self.document.addresses[child.number]
        is_beneath_guard = child.keys[0].startswith("reply ") and place.node.entry.get("shows")
        if self._as_shown and (is_beneath_guard or entry.get("in_step")):
            return
        if (kind := entry["fingerprint"].get("kind")) in ("step", "ask"):
            yield self._user_step(place, child, kind)
        else:
            above = (*place.above, Heading(address, child.name))
            failures = dict(_failures_beneath(child)) or place.failures
            yield from self._node(_Place(child, above, failures))

    # Each kind of step

    def _reply(
        self, place: _Place, key: str, reply: SavedReply, news: str | None, untimed: int
    ) -> Placed:
        node = place.node
        requests = self._take_requests(node.number, key)
        unplaced = self._unplaced[node.number]
        if (number := int(key.split()[1])) <= untimed == len(unplaced):
            requests = [unplaced[number - 1]]
        verdict = (node.get(f"{key} / verdict") or {}).get("value")
        return self._placed(
            place,
            (node.number, key),
            self.timeline.began[node.number, key],
            kind="model",
            name=_model_of(requests),
            usage=_total(requests) if requests or SAVED_AT in reply.entry else None,
            input=news,
            output=reply.message.content,
            failure=verdict[0] if verdict else "",
            **_times(reply.entry.get(BEGAN_AT), reply.entry),
        )

    def _unfinished(self, place: _Place, key: str, news: str | None) -> Iterator[Placed]:
        """Only the requests that were made for it tell of a step that failed or was stopped."""
        node = place.node
        if found := self._requests[node.number, key]:
            requests, (last, entry) = [entry for _, entry in found], found[-1]
            yield self._placed(
                place,
                (node.number, key),
                self.timeline.began[last],
                kind="step" if "function" in entry else "model",
                name=entry.get("function") or _model_of(requests),
                usage=_total(requests),
                input=news,
                output=None,
                failure=place.failure,
                **_times(entry.get(BEGAN_AT), {}),
            )

    def _tool(self, place: _Place, tool: SavedTool) -> Iterator[Placed]:
        node, result = place.node, tool.result
        key = node.number, tool.key
        beneath = [placed for child in tool.beneath for placed in self._child(place, child)]
        starts = [tool.entry.get(BEGAN_AT, tool.entry.get(SAVED_AT))]
        starts += (placed.step.started for placed in beneath)
        moments = [self.timeline.began.get(key), *(placed.began for placed in beneath)]
        call = shown_call(tool.request) if self._as_shown else tool.request
        requests = self._take_requests(*key)
        if result is not None:
            failure: str = tool.cause or ""
        else:
            failure = place.failure if tool.entry else ""
        placed = self._placed(
            place,
            key,
            min(filter(None, moments), default=None) or self._if_never_begun(key),
            kind="tool",
            name=call.name,
            usage=None if node.number in self._unplaced_nested else _total(requests),
            input=call.arguments,
            output=result and self._text(result),
            failure=failure,
            **_times(
                min(filter(None, starts), default=None),
                {} if tool.cause == "interrupted" else tool.entry,
            ),
        )
        yield attrs.evolve(placed, tool=tool)
        yield from beneath

    def _if_never_begun(self, call: Key) -> float:
        """A call that still waits comes after all else, and any other right after its reply."""
        if self.document.claim.questions.get(call, (None, False))[1]:
            return math.inf
        return math.nextafter(self.timeline.saved[call[0], call[1].partition(" / ")[0]], math.inf)

    def _user_step(self, place: _Place, node: SavedNode, kind: str) -> Placed:
        claim, asked = self.document.claim, (node.number, "question")
        text, value = self.document.inputs.get(node.number), node.get("value") or {}
        if kind == "ask" and asked in claim.questions:
            text = json.dumps(claim.questions[asked][0].call.args["question"], ensure_ascii=False)
            value = {"value": claim.verdicts[asked]} if asked in claim.verdicts else {}
        requests = self._take_requests(place.node.number, joined(*node.keys))
        is_unknown = self._unplaced[place.node.number] or place.node.number in self._unplaced_nested
        started = node.entry.get(BEGAN_AT, node.entry.get(SAVED_AT))
        end = node.get("value") or node.get("returned") or node.get("ending") or {}
        return self._placed(
            place,
            (node.number, ""),
            self.timeline.began[node.number, "node"],
            kind=kind,
            name=node.name,
            usage=None if is_unknown else _total(requests),
            input=text,
            output=json.dumps(value["value"], ensure_ascii=False) if "value" in value else None,
            failure=_failure_of(node),
            **_times(started, end),
        )

    def _placed(self, place: _Place, key: Key, began: float, **fields: Any) -> Placed:
        address, data = joined(self.document.addresses[key[0]], key[1]), self.document.data
        is_last = not (place.node.get("ending") or place.node.entry.get("replaceable"))
        if is_last and address == (data["failed_step"] or {}).get("address"):
            fields["failure"] = fields["failure"] or data["error"]
        step = RecordedStep(address=address, node_name=place.node.name, **fields)
        return Placed(step, place.above, key, began)

    def _take_requests(self, node: int, key: str) -> list[Any]:
        return [entry for _, entry in self._requests.pop((node, key), ())]

    def _text(self, message: Message) -> str:
        return (shown_message(message)[0] if self._as_shown else message).content


def _number_of(usage_key: str) -> list[int]:
    return list(map(int, usage_key.split()[1].split(".")))


def _total(requests: list[Any]) -> Usage:
    return sum((load(Usage, each["usage"]) for each in requests), NO_USAGE)


def _model_of(requests: list[Any]) -> str:
    return next((str(each["model"]) for each in reversed(requests) if not each.get("nested")), "")


def _times(started: float | None, end: Mapping[str, Any]) -> dict[str, float | None]:
    seconds = round(end[SAVED_AT] - started, 6) if started and SAVED_AT in end else None
    return {"started": started, "duration_s": seconds}


def _failure_of(node: SavedNode) -> str:
    if (ending := node.get("ending")) is None or ending["status"] != "failed":
        return "" if ending is None else "cancelled"
    error = ending["error"]
    return describe_saved(ending["branch"]["errors"][error] if isinstance(error, int) else error)


def _failures_beneath(node: SavedNode) -> Iterator[tuple[str, str]]:
    for branch in branches_in(node.get("ending") or {}):
        for chunk in branch["chunks"]:
            if chunk["error"] is not None:
                yield chunk["node_name"], describe_saved(branch["errors"][chunk["error"]])
