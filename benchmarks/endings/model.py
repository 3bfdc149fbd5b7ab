"""The model server. Each reply has a *mark* that is a digest of its request.

A prompt holds the marks of earlier replies, so the run's output is right only if every reply went
to its own request. A model's name is `STAGE-ROLE`, and its role says what it does.
"""

import hashlib
import json
import re
import time

from benchmarks.endings.witness import log, read
from tests.support.server import DONE, HANG, Response, Server, delta, refusal, token, usage

MARK = re.compile(r"#[0-9a-f]{10}")

EFFECTS = ("send", "post", "refund")
CALLS = {
    "sender": [["send", "fetch"], ["post"]],
    "boss": [["2-helper", "consult"]],
    "helper": [["refund"]],
    "leader": [["7-deputy"]],
    "deputy": [["send"]],
    "desk": [["transfer_to_8-billing"]],
    "billing": [["close"]],
}


def serving(path):
    return Server(lambda received: _respond(path, received))


def _respond(path, received):
    name, messages = received.json["model"], received.json["messages"]
    (stage, role), attempt = name.split("-"), int(received.path.split("/")[1])
    if role == "sequel":
        said = "\n".join(message.get("content") or "" for message in messages)
        calls = re.findall(r'called (\w+) with \{"stage": (\d+)', said)
        log(path, knows=[(tool, int(stage)) for tool, stage in calls], attempt=attempt)
        return Response([token("I see."), delta("stop"), usage(10, 2), DONE])
    # Whether an effect was interrupted must make no difference to what follows.
    calls = {c["id"]: c["function"]["name"] for m in messages for c in m.get("tool_calls", ())}
    seen = [
        (m.get("content"), [call["function"] for call in m.get("tool_calls", ())])
        for m in messages
        if calls.get(m.get("tool_call_id")) not in EFFECTS
    ]
    mark = "#" + hashlib.sha256(json.dumps([name, seen]).encode()).hexdigest()[:10]
    uses = MARK.findall(json.dumps(messages))
    interrupted = sum("interrupted" in m["content"] for m in messages if m["role"] == "tool")
    log(path, request=mark, attempt=attempt, stage=int(stage), uses=uses, interrupted=interrupted)

    number = sum("tool_calls" in message for message in messages)
    if role == "hung":
        return Response([token("Well"), HANG])
    if role == "broken":
        return refusal(400, "this model is broken")
    if any(event.get("fails") and event["attempt"] == attempt for event in read(path)):
        return refusal(529, "overloaded")
    if role == "late":
        time.sleep(0.03)
    texts, rounds = [f"{role} ", mark], CALLS.get(role, [])
    if role == "typed":
        texts = ['{"mark": ', f'"{mark}"}}'] if len(messages) > 2 else ["not JSON ", mark]
    elif role == "quoter":
        texts = ['{"cents": ', "900000}"]
    elif role in ("router", "moderator"):
        texts = [f"{stage}-", "second"]
    steps = [token(text) for text in texts]
    for index, tool in enumerate(rounds[number] if number < len(rounds) else ()):
        arguments = {"stage": int(stage), "mark": mark} if "-" not in tool else {"task": mark}
        function = {"name": tool, "arguments": json.dumps(arguments)}
        steps.append(
            delta(tool_calls=[{"index": index, "id": f"call_{index}", "function": function}])
        )
    reason = "tool_calls" if len(steps) > len(texts) else "stop"
    return Response([*steps, delta(reason), usage(10, 2), DONE])
