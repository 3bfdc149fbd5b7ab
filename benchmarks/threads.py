"""What a thread costs as it grows: `python -m benchmarks.threads`. It needs the `test` extra.

It exits non-zero if a figure is past its limit.
"""

import argparse
import random
import sqlite3
import statistics
import sys
import tempfile
import time
from contextlib import asynccontextmanager, closing
from pathlib import Path

import anyio

from meshflow import Agent, File, ToolCall, tool
from meshflow.durable import Journal
from meshflow.middleware import Trim
from meshflow.models import Model, Reply
from meshflow.serve import App
from tests.serve.asgi import Call
from tests.serve.desk import open_desk
from tests.serve.servers import in_thread

TASK, REPLY = 200, 1200
"""In characters, so that 500 turns have 0.7 MB of text."""


def words(random_, length):
    return "".join(random_.choices("etaoinshrdlu  ", k=length))


class Writer(Model):
    name = "writer"

    def __init__(self, length):
        self._length, self._random = length, random.Random(length)

    async def generate(self, request, emit):
        await emit(words(self._random, self._length))
        return Reply()


@asynccontextmanager
async def talking(agent, path, is_served):
    """Gives a function that makes one turn of one thread."""
    with Journal(path) as journal:
        if not is_served:
            yield lambda task, files=(): agent.run(task, files=files, journal=journal, thread="t")
            return
        async with (app := App(agent, journal=journal, enable=["threads", "messages"])).lifespan():

            async def say(task, files=()):
                body = {"task": task, "thread": "t", "files": [file.to_dict() for file in files]}
                reply = await Call(app, "POST", "/runs", body).run()
                assert b'"status":"completed"' in reply.body, reply.body

            yield say


async def size_after(turns, path, is_served, files=()):
    random_ = random.Random(0)
    async with talking(Agent("a", model=Writer(REPLY)), path, is_served) as say:
        for _ in range(turns):
            await say(words(random_, TASK), files)
    return path.stat().st_size  # closing has emptied the WAL into it


async def sizes(folder, is_served):
    few, many = [await size_after(n, folder / f"{n}.db", is_served) for n in (50, 500)]
    yield "bytes of 500 turns, over those of 50", many / few, 12
    yield "bytes of 500 turns, over their text", many / (500 * (TASK + REPLY)), 8
    pdf = File(b"%PDF-" + random.Random(0).randbytes(2**20), "application/pdf", name="a.pdf")
    with_pdf = await size_after(50, folder / "pdf.db", is_served, [pdf])
    copies = (with_pdf - few) / len(pdf.to_dict()["data"])
    yield "copies of a 1 MB PDF that is sent with each of 50 turns", copies, 1.1


async def cpu_with_trim(folder, is_served):
    """Two threads take turns, so that a change in the machine's speed affects both."""
    for name, summarizer in [("", None), (" and a summarizer", Agent("s", model=Writer(1500)))]:
        agent = Agent("a", model=Writer(REPLY), middleware=[Trim(4000, summarizer=summarizer)])
        random_, seconds = random.Random(0), ([], [])
        async with (
            talking(agent, folder / f"short{name}.db", is_served) as short,
            talking(agent, folder / f"long{name}.db", is_served) as long,
        ):
            for say in [short] * 35 + [long] * 485:
                await say(words(random_, TASK))
            for say, taken in [*zip((short, long), seconds, strict=True)] * 30:
                task, started = words(random_, TASK), time.process_time()
                await say(task)
                taken.append(time.process_time() - started)
        early, late = map(statistics.mean, seconds)
        yield (
            f"CPU of turn 500 with Trim{name}, over turn 50's {early * 1000:.1f} ms",
            late / early,
            3,
        )


async def fill(path, count):
    """Ann has 100 of `count` threads. The others are copies of one real thread's rows."""
    with Journal(path) as journal:
        agent = Agent("a", model=Writer(10))
        for number in range(100):
            await agent.run("Hi", journal=journal, thread=str(number), owner="ann")
    numbers = (
        f"WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {count - 100})"
    )
    with closing(sqlite3.connect(path)) as database, database:
        database.execute(
            f"{numbers} INSERT INTO meshflow_threads SELECT i, CAST(i % 997 AS BLOB),"
            " CAST(i AS BLOB), node_name, NULL, updated + i * 1e-4, clock"
            " FROM n, (SELECT * FROM meshflow_threads LIMIT 1)"
        )
        database.execute(
            f"{numbers} INSERT INTO meshflow_turns SELECT i, i, position, i, status, ticket, seen,"
            " 0, 0, 0, title, message_id, started FROM n, (SELECT * FROM meshflow_turns LIMIT 1)"
        )


async def listing(folder):
    for count in (1000, 100_000):
        await fill(folder / f"{count}.db", count)
    with Journal(folder / "1000.db") as few, Journal(folder / "100000.db") as many:
        seconds = [], []
        for journal, taken in [*zip((few, many), seconds, strict=True)] * 200:
            started = time.process_time()
            assert len(await journal.threads("ann")) == 50
            taken.append(time.process_time() - started)
    small, large = map(statistics.median, seconds)
    yield (
        f"CPU of listing among 100,000, over {small * 1000:.2f} ms among 1,000",
        large / small,
        1.3,
    )


class Waiter(Model):
    """It makes one call after another until it is told something, and notes when that is."""

    name = "waiter"

    def __init__(self):
        self.read_at = None

    async def generate(self, request, emit):
        if request.messages[-1].content == "Stop":
            self.read_at = time.monotonic()
            return Reply()
        return Reply(tool_calls=[ToolCall(request.messages[0].content)])


async def delays(options):
    """One replica has the run, and another, with a thread and a loop of its own, is told."""
    tools = [tool(lambda: "", name="ask", needs_approval=True), tool(work)]
    agent = Agent("a", model=(model := Waiter()), tools=tools, max_steps=1000)
    keywords, figures = {"enable": ["messages"], "prepare": None}, []
    async with open_desk(agent, **keywords, **options()) as holder:
        with in_thread(App(agent, **keywords, **(others := options())), "uvicorn") as http:
            for task in ["work", "ask"] if "journal" in others else ["work"]:
                seconds = []
                for _ in range(20):
                    run_id, model.read_at = await holder.start(task, None), None
                    await anyio.sleep(0.1 + random.random() / 2)
                    sent_at, path = time.monotonic(), f"/runs/{run_id}/messages"
                    await anyio.to_thread.run_sync(
                        lambda at=path: http.post(at, json={"text": "Stop"})
                    )
                    await holder.once(run_id, "completed")
                    seconds.append(model.read_at - sent_at)
                state = "between calls of 50 ms" if task == "work" else "paused"
                name = f"seconds until a run that is {state} reads it, the most of 20"
                figures.append((name, max(seconds), 1))
    for figure in figures:
        yield figure


async def work() -> str:
    await anyio.sleep(0.05)
    return ""


async def measure(folder, arguments):
    parts = {}
    for where, is_served in (("library", False), ("served", True)):
        (folder / where).mkdir()
        parts[f"{where}: size"] = sizes(folder / where, is_served)
        parts[f"{where}: time"] = cpu_with_trim(folder / where, is_served)
    parts["listing"] = listing(folder)
    with Journal(place := arguments.postgres or folder / "m.db") as one, Journal(place) as two:
        journals = iter((one, two))
        parts["message, journal"] = delays(lambda: {"journal": next(journals)})
        if arguments.redis:
            from meshflow.serve.redis import RedisStore

            parts["message, Redis"] = delays(lambda: {"store": RedisStore(arguments.redis)})
        is_over = False
        for part in (part for part in parts if arguments.only in part):
            async for name, figure, limit in parts[part]:
                print(f"{part}: {name}: {figure:.2f} (limit {limit})", flush=True)
                is_over |= figure > limit
    return is_over


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", metavar="TEXT", help="the parts whose names hold it")
    parser.add_argument("--postgres", metavar="URL", help="for messages, in place of a SQLite file")
    parser.add_argument("--redis", metavar="URL", help="also time messages without a journal")
    parser.add_argument("--backend", default="asyncio", choices=("asyncio", "trio"))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        return anyio.run(measure, Path(folder), arguments, backend=arguments.backend)


if __name__ == "__main__":
    sys.exit(main())
