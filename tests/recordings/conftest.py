import pytest

from meshflow.durable import Journal, Recording
from tests.durable.conftest import location  # noqa: F401
from tests.support.durable import Runs
from tests.support.steering import Store


@pytest.fixture
def runs():
    with Journal(":memory:") as journal:
        yield Runs(journal)


@pytest.fixture
def store():
    return Store()


@pytest.fixture
def saved(runs, tmp_path):
    """Exports the run, and returns it as it comes back from a file."""

    async def export(run_id="r", journal=runs.journal):
        (await journal.export(run_id)).save(path := tmp_path / "run.json")
        return Recording.load(path)

    return export


@pytest.fixture
def record(runs, saved):
    async def run_and_export(node, task="go", **options):
        await runs.attempt(node, task, **options)
        return await saved()

    return run_and_export
