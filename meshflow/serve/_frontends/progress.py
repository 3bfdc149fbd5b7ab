"""What a client that gets no chunks is told of a run: what it does, asks and has come to."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from meshflow._data.chunks import StreamChunk
from meshflow._data.citations import is_web_address
from meshflow._data.notes import as_lines
from meshflow._journal.rows import Question


def progress_of(chunk: StreamChunk) -> str:
    if chunk.metadata.get("replayed"):
        return ""
    if chunk.kind in ("node_start", "task_start"):
        return f"{chunk.node_name} has started"
    if chunk.kind == "tool_call":
        return f"{chunk.node_name} calls {chunk.metadata['tool']}"
    return chunk.content if chunk.kind == "progress" else ""


def wording_of(question: Question) -> str:
    """A model wrote a call's arguments, so they stay on one line with what frames them."""
    if question.on_client:
        return as_lines([f"Run {question.tool} with {question.arguments}, and give its result."])
    if not question.is_ask:
        call = f"{question.tool} with {question.arguments}"
        return as_lines([f"{question.node_name} wants to call {call}. Do you approve?"])
    asked, problem = (question.call.args.get(key) for key in ("question", "problem"))
    return (asked if isinstance(asked, str) else json.dumps(asked, ensure_ascii=False)) + (
        f"\n({problem})" if problem else ""
    )


def why_unanswered(summary: Mapping[str, Any]) -> str:
    """`summary` is that of a run which has failed or was cancelled."""
    return str(summary.get("failure", {}).get("message") or f"the run is {summary['status']}")


def answer_so_far(summary: Mapping[str, Any]) -> str:
    said = summary["messages"]
    return str(said[-1]["content"]) if said and said[-1].get("interrupted") else ""


def links_of(summary: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Returns those of the answer's citations that a client may make links of."""
    cited = (each for said in summary["messages"][-1:] for each in said.get("citations", ()))
    return [each for each in cited if is_web_address(each["url"])]
