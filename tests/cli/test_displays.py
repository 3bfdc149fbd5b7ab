import io
import json
import re

import pytest
from rich.console import Console

from meshflow import StreamChunk
from meshflow.cli._displays import JsonLines, PlainText
from meshflow.cli._panes import TAIL_CHARACTERS, Panes

CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
HOSTILE = "[/bold]\x1b]0;title\x07\x9b2J\r\x7f"


def chunk(kind, node, content="", name=None, **metadata):
    return StreamChunk(kind, content, name or f"n{node}", 0, metadata, node_id=node)


def done(output="", **outputs):
    return StreamChunk("done", output, metadata={"status": "completed", "outputs": outputs})


def panes(file, **options):
    return Panes(Console(file=file, width=60, height=20, color_system=None, **options))


def shown(make, *chunks):
    display = make(file := io.StringIO())
    for item in chunks:
        display.show(item)
    display.close()
    return file.getvalue()


def test_plain_text_streams_one_agent_and_keeps_the_others_whole():
    chunks = [
        *(chunk("node_start", node) for node in (1, 2, 3)),
        *(chunk("token", node, f"{word}{node} ") for word in "ab" for node in (1, 2, 3)),
        chunk("node_end", 2, "a2 b2 "),
    ]
    assert shown(PlainText, *chunks) == "[n1]\na1 b1 "
    rest = [chunk("node_end", 1), chunk("token", 3, "c3"), chunk("node_cancelled", 3), done()]
    assert shown(PlainText, *chunks, *rest) == (
        "[n1]\na1 b1 \n\n[n2]\na2 b2 \n\n[n3]\na3 b3 c3\n(cancelled)\n"
    )


def test_plain_text_streams_a_child_while_its_parent_waits():
    text = shown(
        PlainText,
        chunk("task_start", 1, description="Lead"),
        chunk("node_start", 2, parent_id=1),
        chunk("token", 2, "working"),
    )
    assert text == "[n1]\n(task: Lead)\n\n[n2]\nworking"


EVERY_KIND = [
    chunk("task_start", 1, description="Add"),
    chunk("reasoning", 1, "hm"),
    chunk("reasoning", 1, "m"),
    chunk("tool_call", 1, '{"a": 1}', tool="add"),
    chunk("progress", 1, "half\r\nway", tool="add"),
    chunk("tool_result", 1, "no b", tool="add", failed=True),
    chunk("token", 1, "three"),
    chunk("reset", 1, "It is ", reason="not JSON"),
    chunk("from_the_future", 1, "unknown"),
    chunk("state", 0, "unknown"),
    chunk("token", 1, "3"),
    chunk("task_end", 1, "It is 3", finish_reason="length"),
    done("It is 3", n1="It is 3"),
]


@pytest.mark.parametrize("make", [PlainText, panes])
def test_every_kind_is_shown_and_unknown_ones_are_not(make):
    lines = [line.strip("│ ") for line in shown(make, *EVERY_KIND).splitlines()]
    assert lines[1:10] == [
        "(task: Add)",
        "(thinking) hmm",
        '(calls add: {"a": 1})',
        "(add: half way)",
        "(add failed: no b)",
        "three",
        "(starts again: not JSON)",
        "It is 3",
        "(cut off at the token limit)",
    ]


@pytest.mark.parametrize("make", [PlainText, panes])
def test_output_that_was_never_streamed_is_shown_but_none_is_repeated(make):
    assert "whole" in shown(make, chunk("task_start", 1), chunk("task_end", 1, "whole"))
    assert "[1, 2]" in shown(make, done("[1, 2]", a="one"))
    assert "one" not in shown(make, done("[a]\none\n\n[b]\ntwo", a="one", b="two"))


@pytest.mark.parametrize("make", [PlainText, JsonLines, panes])
def test_control_characters_and_markup_stay_text(make):
    text = shown(
        make,
        chunk("task_start", 1, name=HOSTILE, description=HOSTILE),
        *(chunk("token", 1, character) for character in HOSTILE),
        *(
            chunk(kind, 1, HOSTILE, tool=HOSTILE, reason=HOSTILE)
            for kind in ("reasoning", "tool_call", "progress", "tool_result", "reset", "error")
        ),
        done(HOSTILE),
    )
    assert not CONTROL.search(text)
    assert text.count("[/bold]") >= 12


def test_json_lines_read_back_as_the_same_chunks():
    chunks = [*EVERY_KIND, chunk("token", 1, f"{HOSTILE}\u2028é\n")]
    lines = shown(JsonLines, *chunks).splitlines()
    assert [StreamChunk.from_dict(json.loads(line)) for line in lines] == chunks


def test_the_table_has_a_row_for_each_start_of_a_node():
    text = shown(
        panes,
        chunk("node_start", 1, name="twin"),
        chunk("node_start", 2, name="twin"),
        chunk("node_end", 1, input_tokens=1200, output_tokens=7, duration_s=2.5),
        chunk("node_cancelled", 2, input_tokens=3, output_tokens=4, estimated=True),
        done(),
    )
    assert re.search(r"twin +done +1,200 +7 +2\.5\s+twin +cancelled +~3 +~4.*\s+total", text)


@pytest.mark.parametrize("agents", [1, 3, 50])
def test_a_refresh_draws_the_latest_text_within_the_screen(agents, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    display = panes(file := io.StringIO(), force_terminal=True)
    for node in range(1, agents + 1):
        display.show(chunk("node_start", node))
        for text in ("first ", *["word " * 100] * (TAIL_CHARACTERS // 100), "latest"):
            display.show(chunk("token", node, text))
    try:
        display.refresh()
        frame = file.getvalue()
    finally:
        display.close()
    assert frame.count("\n") < 20
    assert frame.count("latest") == min(agents, 6)
    assert ("and 44 more" in frame) == (agents == 50)
    assert "first" not in frame


def test_a_tools_files_are_named():
    files = [{"name": name, "media_type": "image/png", "size": 1} for name in ("a.png", "")]
    text = shown(
        PlainText, chunk("node_start", 1), chunk("tool_result", 1, "Two", tool="snap", files=files)
    )
    assert "(snap returns: [a.png] [image/png] Two)" in text


@pytest.mark.parametrize("make", [PlainText, panes])
def test_citations_are_numbered_footnotes_that_stay_text(make):
    def cited(node, url, title="", offset=0):
        return chunk("citation", node, url, url=url, title=title, offset=offset)

    end = done("Two", n2="Two")
    end.metadata["citations"] = [{"url": url, "title": ""} for url in ("a:1", "a:4")]
    text = shown(
        make,
        *(chunk("node_start", 1), chunk("token", 1, "Old"), cited(1, "a:refused")),
        *(chunk("reset", 1), chunk("token", 1, "One"), cited(1, "a:1", "First"), cited(1, "a:1")),
        *(chunk("node_end", 1), chunk("node_start", 2), chunk("token", 2, "Two")),
        *(cited(2, "a:2\n\u202e", HOSTILE[:16]), cited(2, "a:1", "First"), chunk("node_end", 2)),
        end,
    )
    assert re.findall(r"\[\d\] .*>", text) == [
        "[1] First <a:1>",
        r"[2] [/bold]\x1b]0;title <a:2\n\u202e>",
        "[1] First <a:1>",
        "[3] <a:4>",
    ]
    assert not CONTROL.search(text)
