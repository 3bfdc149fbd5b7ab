"""A server of all four protocols that refuses whatever the strictest real one would.

Each request is first read into turns, which are then checked alike: `s`ystem, `u`ser, `a`ssistant,
an assistant's `c`alls, and the `r`esults of those.
"""

import base64
import hashlib
import itertools
import json
import re

from tests.models.wire import block, item, named, parts, protocol_of, stop
from tests.support.server import CUT, DONE, Response, delta, refusal

STALE = "Invalid `signature` in `thinking` block. The block is bound to a different conversation."
GEMINI_SIGNATURE = base64.b64encode(b"signed by Gemini").decode()
UNSIGNED = base64.b64encode(b"skip_thought_signature_validator").decode()


def chat_turns(body):
    for role, group in itertools.groupby(body["messages"], lambda message: message["role"]):
        if role == "tool":
            yield "r", [message["tool_call_id"] for message in group]
            continue
        for message in group:
            if calls := message.get("tool_calls"):
                assert all(isinstance(json.loads(c["function"]["arguments"]), dict) for c in calls)
                yield "c", [call["id"] for call in calls]
            else:
                assert role == "user" or message["content"].strip()
                yield role[0], []


def responses_turns(body):
    def speaker(each):
        kind = {"function_call_output": "r"}.get(each["type"], "a")
        return each.get("role", kind)[0]

    for kind, group in itertools.groupby(body["input"], speaker):
        items = list(group)
        assert items[-1]["type"] != "reasoning"
        said = [each for each in items if each["type"] == "message"]
        ids = [each["call_id"] for each in items if "call_id" in each]
        yield from [(kind, [])] * (len(said) - bool(ids))
        if ids:
            yield "c" if kind == "a" else kind, ids


def messages_turns(body):
    for message in body["messages"]:
        content = message["content"]
        blocks = content if isinstance(content, list) else [{"type": "text", "text": content}]
        assert blocks and all(each["text"].strip() for each in blocks if each["type"] == "text")
        calls = [each["id"] for each in blocks if each["type"] == "tool_use"]
        results = [each["tool_use_id"] for each in blocks if each["type"] == "tool_result"]
        assert all(re.fullmatch(r"[\w-]+", id, re.ASCII) for id in calls)
        yield "c" if calls else "r" if results else message["role"][0], calls + results


def gemini_turns(body):
    """A result is matched to its call by name and place, so these ids are made up of those."""
    yield from [("s", [])] * ("systemInstruction" in body)
    for position, content in enumerate(body["contents"]):
        assert content["parts"]
        assert all(p.get("text", "-") or "thoughtSignature" in p for p in content["parts"])
        calls = [p for p in content["parts"] if "functionCall" in p]
        results = [p["functionResponse"] for p in content["parts"] if "functionResponse" in p]
        signatures = {p["thoughtSignature"] for p in content["parts"] if "thoughtSignature" in p}
        assert signatures <= {GEMINI_SIGNATURE, UNSIGNED}
        if calls:
            assert "thoughtSignature" in calls[0]
            asked = [each["functionCall"] for each in calls]
            yield "c", [(position, n, c["name"], c.get("id")) for n, c in enumerate(asked)]
        elif results:
            assert all(isinstance(each["response"], dict) for each in results)
            yield "r", [(position - 1, n, r["name"], r.get("id")) for n, r in enumerate(results)]
        else:
            yield {"user": "u", "model": "a"}[content["role"]], []


TURNS = {
    "chat": chat_turns,
    "responses": responses_turns,
    "messages": messages_turns,
    "gemini": gemini_turns,
}


def check(request, *, any_order):
    turns = list(TURNS[protocol_of(request)](request.json))
    order = "".join(kind for kind, _ in turns)
    pattern = "([sua]|cr)*(u|cr)" if any_order else "s?(u(cr)*a)*u(cr)*"
    assert re.fullmatch(pattern, order), order
    calls = [ids for kind, ids in turns if kind == "c"]
    assert calls == [ids for kind, ids in turns if kind == "r"]
    assert len(every := list(itertools.chain(*calls))) == len(set(every))


def signature(body, position):
    """Claude's thinking is bound to all that came before it."""
    before = [body.get("system"), body.get("tools"), body["messages"][:position]]
    return hashlib.sha256(json.dumps(before).encode()).hexdigest()


def has_stale_thinking(body):
    return any(
        each["type"] == "thinking" and each["signature"] != signature(body, position)
        for position, message in enumerate(body["messages"])
        if isinstance(message["content"], list)
        for each in message["content"]
    )


def reply(request, text, ids, *, thinks=False, ending="stop"):
    """`ending` is `stop`, `length`, `content_filter` or `cut`. Each of `ids` calls `look`."""
    arguments = dict.fromkeys(ids, '{"n":' if ending == "length" else "{}")
    if request.path.endswith("/completions"):
        calls = [{"id": id, "function": {"name": "look", "arguments": arguments[id]}} for id in ids]
        calls = [call | {"index": index} for index, call in enumerate(calls)]
        steps = [delta(reasoning_content="Hm" * thinks), *(delta(content=each) for each in text)]
        steps += [delta(tool_calls=calls), delta(ending) + DONE]
    elif request.path.endswith("/responses"):
        steps = [item(type="reasoning", encrypted_content="E")] * thinks
        steps += [named("response.output_text.delta", delta=each) for each in text]
        steps += [item(type="message", role="assistant", content=[{"text": text}])] * bool(text)
        steps += [
            item(type="function_call", call_id=id, name="look", arguments=arguments[id])
            for id in ids
        ]
        if ending == "content_filter":
            steps.append(
                named("response.incomplete", response={"incomplete_details": {"reason": ending}})
            )
        else:
            steps.append(
                named("response.incomplete" if ending == "length" else "response.completed")
            )
    elif protocol_of(request) == "gemini":
        calls = [{"functionCall": {"id": id, "name": "look", "args": {}}} for id in ids]
        last = calls or [{"text": ""}]
        last[0] |= {"thoughtSignature": GEMINI_SIGNATURE} if thinks else {}
        reason = {"length": "MAX_TOKENS", "content_filter": "SAFETY"}.get(ending, "STOP")
        steps = [parts({"text": "Hm", "thought": True})] * thinks
        steps += [*map(parts, text), parts(*last), parts(finishReason=reason)]
    else:
        if has_stale_thinking(request.json):
            return refusal(400, STALE)
        signed = {"signature": signature(request.json, len(request.json["messages"]))}
        steps = [block(0, {"type": "thinking"}, {"thinking": "Hm"}, signed)] * thinks
        steps.append(block(1, {"type": "text"}, *({"text": each} for each in text)))
        steps += [
            block(
                2, {"type": "tool_use", "id": id, "name": "look"}, {"partial_json": arguments[id]}
            )
            for id in ids
        ]
        steps.append(
            stop({"length": "max_tokens", "content_filter": "refusal"}.get(ending, "end_turn"))
        )
    return Response([*steps[:-1], CUT] if ending == "cut" else steps)
