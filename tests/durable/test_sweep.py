"""A seeded sample of `python -m benchmarks.endings`, which ends a run at every point."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


def sweep(*arguments, module="benchmarks.endings"):
    command = [sys.executable, "-m", module, *arguments]
    return subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)


@pytest.mark.timeout(300)
def test_no_ending_repeats_or_forgets_an_effect(location):
    database = ["--postgres", location, "--seed", "1"] if location.startswith("postgresql") else []
    done = sweep("--sample", "21", *database)
    assert done.returncode == 0 and " 0 failures" in done.stdout, done.stdout + done.stderr
    assert int(re.search(r"(\d+) endings", done.stdout)[1]) >= 17


@pytest.mark.timeout(120)
@pytest.mark.parametrize(
    ("broken", "ending", "point", "fault"),
    [
        ("began", "kill", "after the effect of send in stage 1", "an effect happened twice"),
        ("notes", "stop", "at token 1 of 5-next", "the next turn does not know"),
        ("retelling", "stop after a kill", "at token 1 of 5-next", "and GET says"),
        ("fence", "freeze", "before the step pay bob", "had returned ran again"),
    ],
)
def test_the_sweep_notices_a_product_that_is_broken(broken, ending, point, fault):
    done = sweep("--break", broken, "--ending", ending, "--only", point)
    assert done.returncode == 1 and fault in done.stdout, done.stdout + done.stderr


@pytest.mark.timeout(300)
def test_no_ending_loses_or_repeats_a_turn_or_a_message(location):
    database = ["--postgres", location, "--seed", "1"] if location.startswith("postgresql") else []
    done = sweep("--sample", "6", *database, module="benchmarks.endings.threads")
    assert done.returncode == 0 and " 0 failures" in done.stdout, done.stdout + done.stderr
    assert int(re.search(r"(\d+) endings", done.stdout)[1]) >= 4


@pytest.mark.timeout(120)
@pytest.mark.parametrize(
    ("broken", "ending", "fault"),
    [
        ("notes", "kill", "happened twice: ['ship 3']"),
        ("waiting", "kill", "happened twice: ['refund 2']"),
        ("messages", "message after a kill", "the message is read 0 times"),
    ],
)
def test_the_sweep_of_a_thread_notices_a_product_that_is_broken(broken, ending, fault):
    options = "--break", broken, "--ending", ending, "--only", "after the effect ship 1"
    done = sweep(*options, module="benchmarks.endings.threads")
    assert done.returncode == 1 and fault in done.stdout, done.stdout + done.stderr


@pytest.mark.timeout(300)
def test_no_ending_loses_or_repeats_a_background_call(location):
    database = ["--postgres", location, "--seed", "1"] if location.startswith("postgresql") else []
    done = sweep("--sample", "7", *database, module="benchmarks.endings.background")
    assert done.returncode == 0 and " 0 failures" in done.stdout, done.stdout + done.stderr
    assert int(re.search(r"(\d+) endings", done.stdout)[1]) >= 3


@pytest.mark.timeout(120)
def test_the_sweep_of_background_calls_notices_a_product_that_is_broken():
    options = "--break", "reads", "--ending", "kill", "--only", "after the effect pay"
    done = sweep(*options, module="benchmarks.endings.background")
    assert done.returncode == 1 and "another conversation" in done.stdout, done.stdout + done.stderr
