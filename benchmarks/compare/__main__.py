"""Measure meshflow beside its peers, and rewrite the figures and chart of docs/comparison.md."""

import argparse
import json
import os
import platform
import statistics
import sys
from collections import defaultdict
from datetime import UTC, datetime
from pathlib import Path

from benchmarks import server
from benchmarks.compare import chart, page
from benchmarks.compare.contestants import TITLES
from benchmarks.compare.environments import ROOT, Environment


def machine():
    details = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in details if line.startswith("model name"))
    return (
        f"{len(os.sched_getaffinity(0))} cores of {next(names, platform.machine())}, "
        f"{platform.system()}, Python {platform.python_version()}"
    )


def measure(environments, trio):
    run = {"started": datetime.now(UTC).isoformat(), "machine": machine()}
    samples = defaultdict(lambda: defaultdict(list))

    def take(rounds, module, *arguments, **options):
        # Taking turns spreads the machine's slow moments over everyone.
        for number in range(rounds):
            print(*arguments or [module], f"{number + 1}/{rounds}", file=sys.stderr)
            for environment in environments:
                with server.running() as address:  # a new one, so that its count starts at zero
                    figures = environment.run(module, address, *arguments, **options)
                for key, value in figures.items():
                    samples[environment.name][key].append(value)

    take(1, "probes", "trio", borrowing=trio)
    take(1, "probes", "leftovers", "break")
    take(1, "probes", "leftovers", "timeout")
    take(3, "probes", "stall")
    take(9, "timing")  # last, when the others have written the bytecode
    return {
        each.name: {
            **{key: statistics.median_low(values) for key, values in samples[each.name].items()},
            "samples": samples[each.name],
            "distributions": each.distributions(),
            **run,
        }
        for each in environments
    }


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compare", description=__doc__)
    parser.add_argument(
        "--only",
        nargs="*",
        choices=TITLES,
        default=list(TITLES),
        metavar="NAME",
        help=f"measure these, and keep the others' last figures: {', '.join(TITLES)}",
    )
    parser.add_argument(
        "--cache",
        type=Path,
        default=Path.home() / ".cache/meshflow-compare",
        help="where the environments and the last figures are kept (default: %(default)s)",
    )
    options = parser.parse_args()
    cache = options.cache.resolve()
    saved = cache / "results.json"
    results = json.loads(saved.read_text()) if saved.exists() else {}
    if missing := [name for name in TITLES if name not in {*results, *options.only}]:
        parser.error(f"there are no earlier figures for {', '.join(missing)}: leave out --only")

    if environments := [Environment(cache, name) for name in TITLES if name in options.only]:
        trio = Environment(cache, "trio")  # apart, as some libraries import it if they find it
        for environment in [*environments, trio]:
            environment.install()
        results |= measure(environments, trio)
        saved.write_text(json.dumps(results, indent=1))

    results = {name: results[name] for name in TITLES}
    figures = page.figures(results)
    print(figures)
    page.rewrite(ROOT / "docs/comparison.md", figures)
    (ROOT / "docs/comparison.svg").write_text(chart.draw(results), encoding="utf-8")


if __name__ == "__main__":
    main()
