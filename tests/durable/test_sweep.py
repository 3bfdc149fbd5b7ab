"""A seeded sample of `python -m benchmarks.endings`, which kills a process at every point."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


def sweep(*arguments):
    command = [sys.executable, "-m", "benchmarks.endings", *arguments]
    return subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)


@pytest.mark.timeout(300)
def test_a_run_survives_kills_at_random_points(location):
    database = ["--postgres", location] if location.startswith("postgresql") else []
    done = sweep("--sample", "30", *database)
    assert done.returncode == 0 and " 0 failures" in done.stdout, done.stdout + done.stderr
    assert int(done.stdout.split(", ")[1].split()[0]) >= 25


@pytest.mark.parametrize(
    ("broken", "points", "fault"),
    [
        ("replies", "before the effect of send in stage 1", "asked for again"),
        ("began", "after the effect of send in stage 1", "an effect happened twice"),
        ("winner", "at token 1 of 5-next", "done again after a later one"),
    ],
)
def test_the_sweep_notices_a_journal_that_forgets(broken, points, fault):
    done = sweep("--break", broken, "--only", points)
    assert done.returncode == 1 and fault in done.stdout, done.stdout + done.stderr
