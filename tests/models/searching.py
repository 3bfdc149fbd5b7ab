"""One reply with a search and two citations, as each protocol streams it."""

from meshflow import Citation
from tests.models.wire import MODELS, block, item, named, parts, protocol_of, stop
from tests.support.server import DONE, Response, delta, event

QUERY = "长城 length"
PIECES = ["🧱 Well. ", "长城很长。", " And ", "it is old 👴."]
TEXT = "".join(PIECES)
WALL = {"url": "https://wall.test/a?b=c", "title": "长城 <b>"}
AGE = {"url": "https://age.test/", "title": "Ages"}
CITED = [
    Citation(**page, start=(start := TEXT.index(piece)), end=start + len(piece))
    for page, piece in ((WALL, PIECES[1]), (AGE, PIECES[3]))
]


def model_at(server, protocol, **settings):
    name = {"gemini": "gemini-3-flash", "messages": "claude-sonnet-4-6"}.get(protocol, "m")
    provider = "openrouter" if protocol == "chat" else None
    return MODELS[protocol](name, provider=provider, base_url=server.url, **settings)


def annotation(citation):
    page = {"url": citation.url, "title": citation.title}
    return {**page, "start_index": citation.start, "end_index": citation.end}


def claude_search(index, id="s1", query=QUERY):
    start = {"type": "server_tool_use", "id": id, "name": "web_search", "input": {}}
    return block(index, start, {"partial_json": '{"query": '}, {"partial_json": f'"{query}"}}'})


def claude_result(index, id="s1", content=None):
    pages = [{"type": "web_search_result", **p, "encrypted_content": "E"} for p in (WALL, AGE)]
    start = {"type": "web_search_tool_result", "tool_use_id": id, "content": content or pages}
    return block(index, start)


def claude_text(index, text, page=None):
    cited = {"type": "web_search_result_location", **(page or {}), "encrypted_index": "I"}
    return block(
        index, {"type": "text", "text": ""}, *[{"citation": cited}] * bool(page), {"text": text}
    )


def grounding(queries=(QUERY,)):
    supports = [
        {
            "segment": {
                "startIndex": len(TEXT[: each.start].encode()),
                "endIndex": len(TEXT[: each.end].encode()),
                "text": TEXT[each.start : each.end],
            },
            "groundingChunkIndices": [number],
        }
        for number, each in enumerate(CITED)
    ]
    chunks = [{"web": {"uri": page["url"], "title": page["title"]}} for page in (WALL, AGE)]
    return {"webSearchQueries": queries, "groundingChunks": chunks, "groundingSupports": supports}


def events(protocol):
    """Each has 100 tokens in and 10 out. The last event ends the reply."""
    if protocol == "gemini":
        usage = {"promptTokenCount": 100, "candidatesTokenCount": 10}
        last = parts("", usage=usage, finishReason="STOP", groundingMetadata=grounding())
        return [*(parts(piece, groundingMetadata={}) for piece in PIECES), last]
    if protocol == "chat":
        notes = [{"type": "url_citation", "url_citation": annotation(each)} for each in CITED]
        usage = {"prompt_tokens": 100, "completion_tokens": 10, "cost": 0.25}
        usage["server_tool_use_details"] = {"web_search_requests": 1}
        ending = delta("stop") + event({"choices": [], "usage": usage}) + DONE
        return [*(delta(content=piece) for piece in PIECES), delta(annotations=notes), ending]
    if protocol == "messages":
        return [
            named("message_start", message={"usage": {"input_tokens": 100}}),
            claude_text(0, PIECES[0]),
            claude_search(1),
            claude_result(2),
            *map(claude_text, (3, 4, 5), PIECES[1:], (WALL, None, AGE)),
            stop(output_tokens=10, server_tool_use={"web_search_requests": 1}),
        ]
    # The offsets of Responses are into one message, and this reply has two.
    first, rest = PIECES[0], "".join(PIECES[1:])
    moved = [Citation(c.url, c.title, c.start - len(first), c.end - len(first)) for c in CITED]
    notes = [{"type": "url_citation", **annotation(each)} for each in moved]
    action = {"type": "search", "queries": [QUERY], "sources": [WALL, AGE, {"type": "api"}]}
    said = {"type": "message", "role": "assistant"}
    return [
        named("response.output_text.delta", delta=first),
        item(**said, content=[{"type": "output_text", "text": first}]),
        item(type="web_search_call", id="s1", status="completed", action=action),
        item(type="web_search_call", id="s2", action={"type": "open_page", "url": AGE["url"]}),
        named("response.output_item.added", item=said),
        *(named("response.output_text.delta", delta=piece) for piece in PIECES[1:]),
        *(named("response.output_text.annotation.added", annotation=each) for each in notes),
        item(**said, content=[{"type": "output_text", "text": rest, "annotations": notes}]),
        named("response.completed", response={"usage": {"input_tokens": 100, "output_tokens": 10}}),
    ]


def searched(request):
    return Response(events(protocol_of(request)))
