"""One attempt, in a process of its own, which kills itself at the point that it is armed with."""

import os
import signal
import threading
from collections import Counter

import anyio

from benchmarks.endings import tree, witness
from meshflow._journal import queries
from meshflow._journal.database import Database
from meshflow._journal.encoding import loads
from meshflow._journal.lease import Lease
from meshflow.durable import Journal

LEASE = 0.1

# Ways to break the journal on purpose. Each says which entries are silently not written.
BREAKS = {
    "replies": lambda key, value: "finish_reason" in value,
    "began": lambda key, value: value.get("began") is True,
    "winner": lambda key, value: key in ("winner", "losers"),
    "endings": lambda key, value: key == "ending",
    "order": lambda key, value: key == "returned",
    "choices": lambda key, value: "value" in value,
    "estimates": lambda key, value: key.startswith("usage") and value["usage"].get("estimated"),
}


class Attempt:
    def __init__(self, path, number, armed):
        self.arguments = [str(path), str(number), armed]
        self._path, self._number, self._armed = path, number, armed
        self._addresses = {0: "the run"}
        self._requests = Counter()
        self._written = threading.local()

    def log(self, **event):
        witness.log(self._path, attempt=self._number, **event)

    def point(self, name):
        self.log(point=name, kills=name == self._armed)
        if name == self._armed:
            os.kill(os.getpid(), signal.SIGKILL)

    def watch_writes(self):
        """Make points of the moments before and after each commit, named for what is in it."""
        claim, write, transact = queries.claim, queries.write, Database.transact

        def before(names):
            self._written.names = names
            for name in names:
                self.point(f"before {name}")

        def watched_claim(*arguments):
            found = claim(*arguments)
            self._learn(getattr(found, "entries", {}))
            before(["the claim"] if hasattr(found, "entries") else [])
            return found

        def watched_write(tx, writes, **settings):
            outcomes = write(tx, writes, **settings)
            before([name for each in writes for name in self._names(each)])
            return outcomes

        def watched_transact(database, work, **settings):
            self._written.names = []
            result = transact(database, work, **settings)
            for name in self._written.names:
                self.point(f"after {name}")
            return result

        queries.claim, queries.write = watched_claim, watched_write
        Database.transact = watched_transact

    def _learn(self, entries):
        for (node, key), value in sorted(entries.items(), key=lambda item: item[0]):
            if key == "node":
                above = self._addresses[value["parent"]] if value["parent"] else "root"
                self._addresses[node] = " / ".join([above, *value["keys"]])

    def _names(self, write):
        entries = {key: loads(value) for key, value in write.changes.entries.items() if value}
        self._learn(entries)
        for (node, key), value in entries.items():
            if key.startswith("usage"):
                self._requests[node] += 1
                key = f"usage {self._requests[node]}"
            if key != "node":  # it is written with the node's first entry
                began = " began" * (value.get("began") is True)
                yield f"{self._addresses[node]}: {key}{began}"
        for (node, key), (_, is_open) in write.changes.questions.items():
            yield f"{self._addresses[node]}: {key} {'asked' if is_open else 'withdrawn'}"
        if write.state.status != "running":
            yield f"the status {write.state.status}" + " is reported" * (not write.state.is_leased)


def drop(is_dropped):
    put = Lease.put
    Lease.put = lambda lease, key, value: is_dropped(key[1], value) or put(lease, key, value)


def run(location, run_id, path, port, number, backend, armed, broken):
    attempt, replies = Attempt(path, number, armed), Counter()
    attempt.watch_writes()
    if broken:
        drop(BREAKS[broken])

    def on_chunk(chunk):
        if chunk.is_token and not chunk.metadata.get("replayed"):
            replies[chunk.node_name] += 1
            attempt.point(f"at token {replies[chunk.node_name]} of {chunk.node_name}")

    async def on_end(result):
        attempt.log(bill=result.usage.requests)

    async def main():
        node = tree.build(f"http://127.0.0.1:{port}/{number}", attempt)
        hooks = {"on_chunk": on_chunk, "on_end": on_end}
        keywords = {"journal": journal, "run_id": run_id, "files": tree.FILES, "timeout": 60}
        result = await node.stream("go", **hooks, **keywords).wait()
        for call in result.pending:
            await journal.answer(run_id, call.id, " yes" if call.name == "ask" else True)
        said = {name: text for name, text in result.outputs.items() if "hung" not in name}
        attempt.log(
            status=result.status,
            result=[result.output, said, repr(result.fatal_error), len(result.messages)],
            total=result.total_usage.requests,
        )

    with Journal(location, lease=LEASE) as journal:
        anyio.run(main, backend=backend)
