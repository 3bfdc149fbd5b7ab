"""Whether a token costs the same in a longer reply: `python -m benchmarks.length`.

It exits non-zero if one costs over 1.25 times as much at ten times the length.
"""

import gc
import json
import statistics
import sys
import time

import anyio

from meshflow import Agent
from meshflow.middleware import Redact
from meshflow.testing import FunctionModel

SIZES = (2_000, 20_000, 200_000)  # tokens of four characters
LIMIT = 1.25
ROUNDS = 5


def model_of(size):
    row = {"name": "Ann Lee", "mail": "ann@example.org", "note": "asked about her booking"}
    text = json.dumps({"rows": [row] * (4 * size // len(f"{json.dumps(row)}, "))})
    tokens = [text[start : start + 4] for start in range(0, len(text), 4)]

    async def reply(request):
        for token in tokens:
            yield token

    return FunctionModel(reply)


def plain(model):
    return Agent("a", model=model).stream("go")


def redact(model):
    return Agent("a", model=model, middleware=[Redact(r"\b[\w.]+@[\w.]+")]).stream("go")


def stream_values(model):
    return Agent("a", model=model, output_type=dict[str, list[dict]]).stream_values("go")


async def drain(stream):
    async with stream:
        async for _ in stream:
            pass


def microseconds_a_token(open_stream, size, backend):
    stream = open_stream(model_of(size))
    gc.collect()
    start = time.process_time()
    anyio.run(drain, stream, backend=backend)
    return (time.process_time() - start) / size * 1e6


def main():
    worst = 0.0
    for open_stream in (plain, redact, stream_values):
        for backend in ("asyncio", "trio"):
            microseconds_a_token(open_stream, SIZES[0], backend)  # to warm up
            rounds = [
                [microseconds_a_token(open_stream, size, backend) for size in SIZES]
                for _ in range(ROUNDS)
            ]
            costs = [statistics.median(column) for column in zip(*rounds, strict=True)]
            worst = max(worst, costs[1] / costs[0], costs[2] / costs[1])
            cells = (f"{size:,}: {cost:.1f} us" for size, cost in zip(SIZES, costs, strict=True))
            print(f"{open_stream.__name__:14} {backend:8}", *cells, sep="   ")
    return worst > LIMIT


if __name__ == "__main__":
    sys.exit(main())
