"""kill -9 at every point of a run, then a resume: `python -m benchmarks.endings`.

It needs the `test` extra, and exits non-zero if any resume goes wrong.
"""

import argparse
import os
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.endings import sweep
from benchmarks.endings.attempt import BREAKS

BACKENDS = ("asyncio", "trio")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--postgres", metavar="URL", help="in place of a SQLite file")
    parser.add_argument("--break", dest="broken", choices=BREAKS, help="to see the sweep fail")
    parser.add_argument("--sample", type=int, metavar="N", help="only N kills, chosen by a seed")
    parser.add_argument("--only", metavar="TEXT", default="", help="the points whose names hold it")
    options = parser.parse_args()

    started, unbroken = time.monotonic(), sweep.play(location=options.postgres)
    points = [point for point in sweep.points_of(unbroken) if options.only in point]
    # Each point is killed on both backends. One resumes on the same backend, and one on the other.
    cases = [(p, (first, BACKENDS[n % 2])) for n, p in enumerate(points) for first in BACKENDS]
    if options.sample:
        cases = random.Random(0).sample(cases, options.sample)

    def try_case(case):
        record = sweep.play(*case, location=options.postgres, broken=options.broken)
        if faults := list(sweep.faults(record, unbroken)):
            print(*case, *list(dict.fromkeys(faults))[:3], sep="\n    ", flush=True)
        return sweep.was_killed(record), bool(faults)

    with ThreadPoolExecutor(os.cpu_count() + 1) as pool:
        kills, failures = map(sum, zip(*pool.map(try_case, cases), strict=True))
    print(
        f"{len(points)} points, {kills} kills, {len(cases) - kills} runs that missed their point, "
        f"{failures} failures, {time.monotonic() - started:.0f} s"
    )
    return failures > 0


if __name__ == "__main__":
    sys.exit(main())
