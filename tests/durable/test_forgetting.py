"""What `Journal.forget` leaves on the disk."""

import subprocess
import sys
from pathlib import Path

import pytest

from meshflow.durable import Journal
from tests.durable.test_journal import stored_bytes
from tests.support.durable import Runs
from tests.support.fakes import echo

FILLS_THE_DISK = """
import contextlib, os, pathlib, sys
import anyio
from meshflow import MeshflowError
from meshflow.durable import Journal
from tests.support.fakes import echo

folder, journal = pathlib.Path(sys.argv[1]), Journal(sys.argv[1] + "/runs.db", lease=0.2)
with contextlib.suppress(MeshflowError):
    for number in range(int(sys.argv[2])):
        echo("a").run_sync(f"secret {number}. " * 10_000, journal=journal, run_id=str(number))
if sys.argv[3] == "reopened":
    journal.close()
with contextlib.suppress(OSError), open(folder / "other", "wb", buffering=0) as other:
    while True:
        other.write(bytes(4096))
assert os.statvfs(folder).f_bavail == 0
if sys.argv[3] == "reopened":
    journal = Journal(folder / "runs.db")
assert anyio.run(journal.forget, "0") and anyio.run(journal.forget, "1")
stored = b"".join(path.read_bytes() for path in folder.iterdir())
assert b"secret 0." not in stored and b"secret 1." not in stored and b"secret 2." in stored
"""


@pytest.mark.anyio
async def test_no_file_has_the_text_afterwards(tmp_path):
    with Journal(tmp_path / "runs.db") as journal, Journal(tmp_path / "runs.db") as other:
        await Runs(journal, "kept").attempt(echo("a"), "harmless")
        await Runs(journal).attempt(echo("a"), "secret")
        assert b"secret" in stored_bytes(tmp_path)
        assert await other.forget("r")
        assert b"secret" not in stored_bytes(tmp_path) and b"harmless" in stored_bytes(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("runs", [3, 1000], ids=["filled by others", "filled by the journal"])
@pytest.mark.parametrize("journal", ["open", "reopened"])
def test_a_run_can_be_forgotten_on_a_full_disk(tmp_path, runs, journal):
    def on_a_small_disk(*command):
        """The disk is in a mount namespace that ends with the command."""
        script = 'mount -t tmpfs -o size=8m none "$0" && exec "$@"'
        words = ["unshare", "--mount", "sh", "-c", script, tmp_path, *command]
        return subprocess.run(words, cwd=Path(__file__).parents[2], capture_output=True, text=True)

    if sys.platform != "linux" or on_a_small_disk("true").returncode:
        pytest.skip("needs the right to mount a file system")
    done = on_a_small_disk(sys.executable, "-c", FILLS_THE_DISK, tmp_path, str(runs), journal)
    assert done.returncode == 0, done.stderr
