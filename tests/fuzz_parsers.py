"""Fuzzes the event splitter and the four parsers. It needs atheris.

    python -m tests.fuzz_parsers -max_total_time=180

Any bytes must give a `ModelError`, or a reply that can be stored and sent back on every protocol.
"""

import json
import random
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["meshflow.models", "meshflow._http"]):
    from meshflow import Message, ModelError
    from meshflow.models import Request
    from tests.models import searching, test_anthropic_messages, test_openai_responses, wire

MODELS = {name: model("m", base_url="http://127.0.0.1") for name, model in wire.MODELS.items()}
SEEDS = [
    *(path.read_bytes() for path in wire.RECORDED),
    test_anthropic_messages.THOUGHTFUL,
    test_openai_responses.THOUGHTFUL,
    *(b"".join(searching.events(protocol)) for protocol in wire.MODELS),
]
ODD = [None, True, -1, 2**70, 1e999, "", "\ud83d", "error", "text", "tool_use", [], [1], {}]


def check(stream):
    point = sum(stream[-2:]) * len(stream) // 511
    assert wire.split(stream) == wire.split(stream[:point], stream[point:])
    for maker in MODELS.values():
        try:
            pieces, reply = wire.parse(maker._parser(Request(()), frozenset()), stream)
        except ModelError:
            continue
        text = "".join(text for kind, text in pieces if kind == "text")
        message = Message("assistant", text, tool_calls=reply.tool_calls, opaque=reply.opaque)
        stored = json.dumps(message.to_dict(), ensure_ascii=False, allow_nan=False).encode()
        for model in MODELS.values():
            wire.body(model, Message.from_dict(json.loads(stored)))


def mutate(stream, max_size, seed):
    """Changing bytes mostly breaks the JSON, so half the time one value is changed instead."""
    rng, lines = random.Random(seed), stream.split(b"\n")
    chosen = rng.choice([n for n, line in enumerate(lines) if line[:7] == b"data: {"] or [0])
    try:
        document = json.loads(lines[chosen][6:])
    except (ValueError, RecursionError):
        document = None
    if not (document and isinstance(document, dict)) or rng.random() < 0.5:
        return atheris.Mutate(stream, max_size)
    node = document
    while True:
        key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
        if not (node[key] and isinstance(node[key], dict | list)) or rng.random() < 0.2:
            break
        node = node[key]
    node[key] = rng.choice(ODD)
    lines[chosen] = b"data: " + json.dumps(document).encode()
    return b"\n".join(lines)[:max_size]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate(SEEDS):
            Path(corpus, str(number)).write_bytes(seed)
        atheris.Setup([*sys.argv, corpus], check, custom_mutator=mutate)
        atheris.Fuzz()
