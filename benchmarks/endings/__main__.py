"""Ends a served run in every way at every point, and goes on: `python -m benchmarks.endings`.

It needs the `test` extra, and exits non-zero if any case goes wrong.
"""

import os
import random
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from benchmarks.endings import choosing, judging, sweep, tree
from benchmarks.endings.points import BREAKS

BACKENDS = ("asyncio", "trio")


def main():
    options = choosing.parse_options(__doc__, BREAKS, sweep.ENDINGS)
    started, random_ = time.monotonic(), random.Random(options.seed)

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
        cases = [
            sweep.Case(
                point,
                ending,
                backends=(random_.choice(BACKENDS), random_.choice(BACKENDS)),
                deploy=random_.choice(tree.DEPLOYS) if ending == "deploy" else "",
            )
            for point, ending in choosing.pairs(points, options.ending, random_)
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
