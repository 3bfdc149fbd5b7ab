"""Ends a served run in every way at every point, and goes on: `python -m benchmarks.endings`.

It needs the `test` extra, and exits non-zero if any case goes wrong.
"""

import argparse
import itertools
import os
import random
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from benchmarks.endings import judging, sweep, tree
from benchmarks.endings.points import BREAKS

BACKENDS = ("asyncio", "trio")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--postgres", metavar="URL", help="in place of a SQLite file")
    parser.add_argument("--break", dest="broken", choices=BREAKS, help="to see the sweep fail")
    parser.add_argument("--sample", type=int, metavar="N", help="only N cases, chosen by a seed")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", metavar="TEXT", default="", help="the points whose names hold it")
    parser.add_argument("--ending", action="append", choices=sweep.ENDINGS, help="only these")
    options = parser.parse_args()

    started, endings = time.monotonic(), options.ending or sweep.ENDINGS
    random_ = random.Random(options.seed)

    def play(case, **more):
        return sweep.play(case, location=options.postgres, **more)

    def try_case(case):
        record = play(case, broken=options.broken)
        if faults := list(judging.faults(case, record, unbroken)):
            print(case, *list(dict.fromkeys(faults))[:3], sep="\n    ", flush=True)
        return judging.outcome(record), bool(faults)

    with ThreadPoolExecutor(os.cpu_count() + 1) as pool:
        unbroken = {"": play(sweep.Case())}
        points = [point for point in judging.points_of(unbroken[""]) if options.only in point]
        # The endings take turns, so that a small sample has each of them.
        shuffled = [[(p, e) for p in random_.sample(points, len(points))] for e in endings]
        cases = [
            sweep.Case(
                point,
                ending,
                backends=(random_.choice(BACKENDS), random_.choice(BACKENDS)),
                deploy=random_.choice(tree.DEPLOYS) if ending == "deploy" else "",
            )
            for point, ending in itertools.chain(*zip(*shuffled, strict=True))
        ][: options.sample]
        codes = list({case.deploy for case in cases} - {""})
        unbroken |= zip(
            codes, pool.map(lambda code: play(sweep.Case(code=code)), codes), strict=True
        )
        outcomes, failures = zip(*pool.map(try_case, cases), strict=True)
    for (ending, outcome), count in sorted(
        Counter(zip((case.ending for case in cases), outcomes, strict=True)).items()
    ):
        print(f"{ending}: {count} {outcome}")
    print(
        f"{len(points)} points, {len(cases) - outcomes.count('missed')} endings, "
        f"{outcomes.count('missed')} runs that missed their point, "
        f"{sum(failures)} failures, {time.monotonic() - started:.0f} s"
    )
    return any(failures)


if __name__ == "__main__":
    sys.exit(main())
