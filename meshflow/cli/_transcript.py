"""What a run's chunks say to a person: printable text, in a section for each node. No I/O."""

from __future__ import annotations

import re
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal, TypeAlias

import attrs

from meshflow._data.chunks import StreamChunk
from meshflow._data.open_nodes import NodeState, OpenNodes
from meshflow.cli._terminal import exact, one_line, printable

Tone: TypeAlias = Literal["answer", "reasoning", "note"]
Piece: TypeAlias = tuple[Tone, str]

_LABEL = re.compile(r"^\[.*\]\n", re.MULTILINE)

_ENDINGS = {
    "node_end": "done",
    "task_end": "done",
    "node_cancelled": "cancelled",
    "error": "failed",
}


class Footnotes:
    """Numbers the pages that a run cites. A page keeps its number wherever it is cited."""

    def __init__(self) -> None:
        self.numbers: dict[str, int] = {}

    def lines(self, citations: Iterable[Mapping[str, Any]]) -> str:
        lines: dict[str, str] = {}
        for url, title in ((each["url"], each["title"]) for each in citations):
            number = self.numbers.setdefault(url, len(self.numbers) + 1)
            words = (f"[{number}]", exact(one_line(title)), f"<{exact(url)}>")
            lines.setdefault(url, " ".join(filter(None, words)) + "\n")
        return "".join(lines.values())


@attrs.define(eq=False)
class Section:
    """One start of a node, as it is printed."""

    node: NodeState
    parent: Section | None
    footnotes: Footnotes
    seconds: float = 0.0
    _started_at: float = attrs.field(factory=time.monotonic)
    _cited: list[Mapping[str, Any]] = attrs.field(factory=list)
    _tone: Tone = "answer"
    _answered: bool = False
    _mid_line: bool = False

    @property
    def name(self) -> str:
        return one_line(self.node.start.node_name)

    @property
    def is_open(self) -> bool:
        return self.node.end is None

    @property
    def status(self) -> str:
        return "running" if self.node.end is None else _ENDINGS[self.node.end.kind]

    @property
    def usage(self) -> dict[str, object]:
        return {} if self.node.end is None else self.node.end.metadata

    def read(self, chunk: StreamChunk) -> Iterator[Piece]:
        """The text that `chunk` adds to this section."""
        content, metadata = chunk.content, chunk.metadata
        match chunk.kind:
            case "token":
                yield from self._write("answer", content)
            case "reasoning":
                label = "" if self._tone == "reasoning" else "(thinking) "
                yield from self._write("reasoning", label + content)
            case "citation":
                self._cited.append(metadata)
            case "task_start":
                yield from self._note(f"task: {metadata.get('description', '')}")
            case "tool_call":
                yield from self._note(f"calls {metadata.get('tool', '')}: {content}")
            case "progress":
                yield from self._note(f"{metadata.get('tool', '')}: {content}")
            case "tool_result":
                verb = "failed" if metadata.get("failed") else "returns"
                files = (f"[{f['name'] or f['media_type']}]" for f in metadata.get("files", ()))
                result = " ".join([*files, content])
                yield from self._note(f"{metadata.get('tool', '')} {verb}: {result}")
            case "results_read" if self._mid_line:
                yield from self._write("answer", "\n")
            case "reset" if "keeps_text" not in metadata:
                self._cited = [each for each in self._cited if each["offset"] < len(content)]
                yield from self._note(f"starts again: {metadata.get('reason', '')}")
                yield from self._write("answer", content)
            case "error":
                yield from self._note(f"failed: {content}")
            case "node_cancelled":
                yield from self._note("cancelled")
            case "node_end" | "task_end":
                if not self._answered:
                    yield from self._write("answer", content)
                if metadata.get("finish_reason") == "length":
                    yield from self._note("cut off at the token limit")
        if not self.is_open:
            yield from self._write("note", self.footnotes.lines(self._cited))
            self.seconds = metadata.get("duration_s", time.monotonic() - self._started_at)

    def _note(self, text: str) -> Iterator[Piece]:
        return self._write("note", f"({one_line(text)})\n")

    def _write(self, tone: Tone, text: str) -> Iterator[Piece]:
        if text := printable(text):
            if tone != self._tone and self._mid_line:
                text = f"\n{text}"
            self._tone, self._mid_line = tone, not text.endswith("\n")
            self._answered |= tone == "answer"
            yield tone, text


class Transcript:
    """Sorts chunks into sections."""

    def __init__(self) -> None:
        self.sections: dict[NodeState, Section] = {}
        self._open_nodes = OpenNodes()
        self._footnotes = Footnotes()

    def section_of(self, chunk: StreamChunk) -> Section | None:
        """Take the run's next chunk. Returns `None` for one that belongs to no node."""
        if (node := self._open_nodes.add(chunk)) is None:
            return None
        if node not in self.sections:
            parent = self.sections[node.parent] if node.parent else None
            self.sections[node] = Section(node, parent, self._footnotes)
        return self.sections[node]

    def unseen(self, done: StreamChunk) -> str:
        """Returns what the sections lack of the run's output and of its sources."""
        cited = done.metadata.get("citations", ())
        if not (output := _unseen_output(done)):
            cited = [each for each in cited if each["url"] not in self._footnotes.numbers]
        return "\n".join(filter(None, [output, self._footnotes.lines(cited).rstrip()]))


def _unseen_output(done: StreamChunk) -> str:
    """The run's output, unless it only repeats what the agents wrote, with or without labels."""
    outputs = done.metadata.get("outputs", {}).values()
    seen = {line for output in outputs for line in output.splitlines()}
    lines = {line for line in _LABEL.sub("", done.content).splitlines() if line.strip()}
    return "" if lines <= seen else printable(done.content)
