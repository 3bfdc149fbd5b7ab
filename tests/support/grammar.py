"""The rules that every complete sequence of chunks obeys."""

import json

CLOSES = {"node_end": "node_start", "task_end": "task_start"}


def check_grammar(chunks, result=None):
    """Assert the rules, and return the run's status."""
    *body, done = chunks
    assert done.is_done
    assert not any(chunk.is_done for chunk in body)
    status = done.metadata["status"]
    assert status in ("completed", "partial", "failed", "cancelled", "paused")
    is_paused = status == "paused"
    assert is_paused or (status == "completed") == (not any(chunk.is_error for chunk in body))

    opened, text, calls, parents = {}, {}, set(), set()
    drafts = set()
    for chunk in chunks:
        assert json.loads(json.dumps(chunk.metadata, allow_nan=False)) == chunk.metadata
        kind, node = chunk.kind, chunk.node_id
        if kind in ("node_start", "task_start"):
            assert node == len(text) + 1
            assert chunk.metadata["parent_id"] in (0, *opened)
            parents.add(chunk.metadata["parent_id"])
            opened[node], text[node] = chunk, ""
        elif node:
            start = opened[node]
            assert (chunk.node_name, chunk.task_index) == (start.node_name, start.task_index)
        if kind == "token":
            assert chunk.content
            text[node] += chunk.content
        elif kind == "reset":
            assert "keeps_text" not in chunk.metadata or chunk.content == text[node]
            text[node], drafts = chunk.content, {each for each in drafts if each[0] != node}
        elif kind == "tool_call_delta":
            assert chunk.content and (node, chunk.metadata["call_id"]) not in calls
            drafts.add((node, chunk.metadata["call_id"]))
        elif kind == "tool_call":
            drafts.discard((node, chunk.metadata["call_id"]))
            assert (node, chunk.metadata["call_id"]) not in calls
            calls.add((node, chunk.metadata["call_id"]))
        elif kind == "tool_result":
            calls.remove((node, chunk.metadata["call_id"]))
        elif kind == "error":
            assert chunk.content and chunk.metadata["type"]
        if node and kind in ("node_end", "task_end", "node_cancelled", "error"):
            start = opened.pop(node)
            assert CLOSES.get(kind, start.kind) == start.kind
            assert not any(other.metadata["parent_id"] == node for other in opened.values())
            assert kind not in CLOSES or not any(owner == node for owner, _ in drafts)
            may_wait = is_paused and kind == "node_cancelled"
            assert may_wait or not any(owner == node for owner, _ in calls)
            # A task run by something other than an agent has an output but no tokens.
            if kind != "error" and (start.kind == "node_start" or text[node]):
                assert chunk.content == text[node]
    assert not opened and (is_paused or not calls)
    assert is_paused == ("pending" in done.metadata)

    cancels = [c for c in body if c.is_error and c.metadata["type"] == "Cancelled"]
    assert len(cancels) <= (not is_paused)
    if status == "cancelled":
        assert cancels[0].node_id == 0
        assert all(chunk.is_error for chunk in body[body.index(cancels[0]) :])
    if status in ("failed", "cancelled", "paused"):
        assert done.content == ""
    if result is not None:
        assert (result.status, result.output) == (status, done.content)
        assert result.outputs == done.metadata["outputs"]
        assert result.total_usage.to_dict().items() <= done.metadata.items()
        check_history(result.messages)
        pending = [call["call_id"] for call in done.metadata.get("pending", ())]
        assert [call.id for call in result.pending] == pending
        assert not (is_paused and (result.messages or result.transcript))
    return status


def check_history(messages):
    """No system message, and each tool call is answered once, straight away."""
    unanswered = []
    for message in messages:
        assert message.role != "system"
        if message.role == "tool":
            unanswered.remove(message.call_id)
        else:
            assert not unanswered
            unanswered = [call.id for call in message.tool_calls]
    assert not unanswered


def kinds(chunks):
    return [chunk.kind for chunk in chunks]


def outline(chunks):
    return [f"{chunk.kind} {chunk.node_name}" for chunk in chunks if not chunk.is_token]


async def collect(stream):
    """Read a chunk stream to its end, checking the grammar."""
    chunks = [chunk async for chunk in stream]
    check_grammar(chunks, stream.result)
    return chunks
