"""The terminal display: a live pane for each node, then a table of tokens and time.

Only open nodes are redrawn, and only the end of each, so a refresh costs the same however long the
run is. A node that closes is printed once, whole, above them. All text goes to rich as `Text`,
which it never reads as markup.
"""

from __future__ import annotations

import itertools
import time
from collections.abc import Mapping

from rich import box
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.panel import Panel
from rich.table import Table
from rich.text import Text

from meshflow._data.chunks import StreamChunk
from meshflow.cli._displays import Display
from meshflow.cli._transcript import Piece, Section, Transcript
from meshflow.models._local.loading import is_loading

TAIL_CHARACTERS = 2000
BORDER_ROWS = 2

_TONES = {"answer": "", "reasoning": "dim italic", "note": "dim"}
_STATUSES = {"running": "cyan", "done": "green", "cancelled": "yellow", "failed": "red"}


class _Pane:
    def __init__(self) -> None:
        self._pieces: list[Piece] = []
        self._tail: list[Piece] = []
        self._tail_size = 0

    def add(self, piece: Piece) -> None:
        tone, text = piece
        self._pieces.append(piece)
        self._tail.append((tone, text[-TAIL_CHARACTERS:]))
        self._tail_size += len(self._tail[-1][1])
        # Each cut may move the line breaks, so the tail is cut seldom, and by half.
        if self._tail_size > 2 * TAIL_CHARACTERS:
            cut = 0
            while self._tail_size - len(self._tail[cut][1]) >= TAIL_CHARACTERS:
                self._tail_size -= len(self._tail[cut][1])
                cut += 1
            del self._tail[:cut]

    def whole(self) -> Text:
        return _styled(self._pieces)

    def last_rows(self, console: Console, rows: int) -> Text:
        lines = _styled(self._tail).wrap(console, max(console.width - 4, 1))
        return Text("\n", no_wrap=True).join(lines[-rows:])


class Panes(Display):
    def __init__(self, console: Console) -> None:
        self._console = console
        self._transcript = Transcript()
        self._open: dict[Section, _Pane] = {}
        self._live: Live | None = None
        self._changed = False
        self._started_at = time.monotonic()

    def show(self, chunk: StreamChunk) -> None:
        self._changed = True
        if (section := self._transcript.section_of(chunk)) is not None:
            if section not in self._open:
                self._open[section] = _Pane()
            for piece in section.read(chunk):
                self._open[section].add(piece)
            if not section.is_open:
                self._print(_panel(section.name, section.status, self._open.pop(section).whole()))
        elif chunk.is_done:
            self.close()
            if output := self._transcript.unseen(chunk):
                self._print(_panel("output", "done", Text(output)))
            self._print(self._table(chunk))

    def refresh(self) -> None:
        if is_loading():
            self.pause()  # leave the terminal to the progress bars
        elif self._live is None or self._changed:
            if self._live is None:
                self._live = Live(console=self._console, auto_refresh=False, transient=True)
                self._live.start()
                self._console.show_cursor()  # or it would stay hidden if the process were killed
            self._live.update(self._open_panes(), refresh=True)
            self._changed = False

    def close(self) -> None:
        self.pause()

    def pause(self) -> None:
        if self._live is not None:
            self._live.update(Group())
            self._live.stop()
            self._live = None

    def _print(self, finished: RenderableType) -> None:
        if self._live is not None:
            self._live.update(Group())  # each print redraws the live part, which is out of date
        elif is_loading():
            self._console.line()  # to get past a progress bar
        self._console.print(finished)

    def _open_panes(self) -> Group:
        height = self._console.height - 2
        count = max(min(len(self._open), height // (BORDER_ROWS + 1)), 1)
        rows = max(height // count - BORDER_ROWS, 1)
        parts: list[RenderableType] = [
            _panel(section.name, section.status, pane.last_rows(self._console, rows))
            for section, pane in itertools.islice(self._open.items(), count)
        ]
        # The last row stays even if empty: after a full one, the terminal's echo of ^C would wrap.
        hidden = len(self._open) - count
        return Group(*parts, Text(f"and {hidden} more at work" if hidden > 0 else "", "dim"))

    def _table(self, done: StreamChunk) -> Table:
        table = Table("agent", "status", box=box.SIMPLE_HEAD)
        for heading in ("tokens in", "tokens out", "seconds"):
            table.add_column(heading, justify="right")
        for section in self._transcript.sections.values():
            table.add_row(*_cells(section.name, section.status, section.usage, section.seconds))
        seconds = time.monotonic() - self._started_at
        total = _cells("total", done.metadata["status"], done.metadata, seconds)
        table.add_row(*total, style="bold")
        return table


def _styled(pieces: list[Piece]) -> Text:
    text = Text()
    for tone, group in itertools.groupby(pieces, key=lambda piece: piece[0]):
        text.append("".join(part for _, part in group), _TONES[tone])
    text.rstrip()
    return text


def _panel(name: str, status: str, body: Text) -> Panel:
    return Panel(body, title=Text(name, "bold"), title_align="left", border_style=_STATUSES[status])


def _cells(name: str, status: str, usage: Mapping[str, object], seconds: float) -> list[Text]:
    about = "~" if usage.get("estimated") else ""
    counts = [f"{about}{usage.get(key, 0):,}" for key in ("input_tokens", "output_tokens")]
    return [Text(cell) for cell in (name, status, *counts, f"{seconds:.1f}")]
