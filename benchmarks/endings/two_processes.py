"""A sweep in which one process serves up to an ending, and another goes on from there."""

import multiprocessing
import os
import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.endings import choosing, witness
from benchmarks.endings.judging import points_of
from benchmarks.endings.sweep import Job
from benchmarks.endings.witness import having

PATIENCE = 60

_processes = multiprocessing.get_context("forkserver")


def play(customer, point, ending, backends, options):
    """One process serves up to the ending, and if that is its end, another goes on."""
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "record")).touch()
        place = options.postgres or str(Path(folder, "runs.db")), os.urandom(12).hex(), path, 0
        for number, backend in enumerate(backends, 1):
            armed = point if number == 1 else ""
            job = Job(*place, number, "", armed, ending, customer.SIGNALS[ending], options.broken)
            (process := _processes.Process(target=customer.run, args=(job, backend))).start()
            process.join(PATIENCE)
            process.kill()
            if having(record := witness.read(path), "turns"):
                break
        return record


def main(description, customer, faults_in):
    """`customer` is a module with `run`, `SIGNALS` and `BREAKS`. Its last event has `turns`."""
    backends = "anyio._backends._asyncio", "anyio._backends._trio"
    _processes.set_forkserver_preload([customer.__name__, *backends, "psycopg"])
    options = choosing.parse_options(description, customer.BREAKS, customer.SIGNALS)
    started, random_ = time.monotonic(), random.Random(options.seed)

    def try_case(case):
        if faults := list(faults_in(record := play(customer, *case, options), case[1])):
            print(case, *faults[:3], sep="\n    ", flush=True)
        is_reached = any(event["ends"] for event in having(record, "point"))
        return is_reached, len(having(record, "accepted")), bool(faults)

    points = [
        p for p in points_of(play(customer, "", "kill", ["asyncio"], options)) if options.only in p
    ]
    cases = [
        (*case, random_.choices(("asyncio", "trio"), k=2))
        for case in choosing.pairs(points, options.ending, random_)
    ][: options.sample]
    with ThreadPoolExecutor(os.cpu_count() + 1) as pool:
        reached, accepted, failures = zip(*pool.map(try_case, cases), strict=True)
    print(
        f"{len(points)} points, {sum(reached)} endings, {reached.count(False)} runs that missed "
        f"their point, {sum(accepted)} messages accepted, {sum(failures)} failures, "
        f"{time.monotonic() - started:.0f} s"
    )
    return any(failures)
