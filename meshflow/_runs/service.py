"""Every route starts, stops and reads runs through `Runs`, with or without a journal."""

from __future__ import annotations

from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractContextManager, AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import anyio
import attrs

from meshflow._data.files import checked_files
from meshflow._data.messages import Message
from meshflow._engine.job import Job
from meshflow._journal.journal import Journal, writer_of
from meshflow._journal.queue import open_queue
from meshflow._journal.schema import create_listed_tables, create_served_tables
from meshflow._journal.served_queries import Listed
from meshflow._nodes.crew.crew import Crew, missing_inputs
from meshflow._nodes.node import start, work_of
from meshflow._nodes.options import RunOptions
from meshflow._runs.errors import Conflict, InvalidInput, ShuttingDown, UnknownRun
from meshflow._runs.follower import Follower, Position
from meshflow._runs.ids import RUN_ID, keyed_run_id, new_run_id
from meshflow._runs.inputs import Answer, Input, Stop, with_approver
from meshflow._runs.log import notes_in, parse_lines, read_log
from meshflow._runs.replica import Replica, ServiceConfig, open_replica
from meshflow._runs.retries import Listing, RefusedTasks
from meshflow._runs.runner import Runner
from meshflow._runs.table import RunTable, StoredRun
from meshflow._util.timings import timings

if TYPE_CHECKING:
    from meshflow._recordings.document import Document
    from meshflow._runs.dispatcher import Dispatcher
    from meshflow._runs.threads import Threads

MEMORY_TTL = 3600

_OF_A_TURN = ("thread", "when_busy", "replaces")


class Runs:
    """Its methods raise a `Refusal`, or `StoreError` or `StorageError` if a store is away."""

    def __init__(self, replica: Replica, dispatcher: Dispatcher | None) -> None:
        self.replica = replica
        self._config = replica.config
        self._dispatcher = dispatcher
        # With a journal, the logs still have the runs that cannot pause, and those from before it.
        self._tables: list[RunTable] = [replica.log_table]
        if dispatcher is not None:
            self._tables.insert(0, dispatcher.table)

    @property
    def dispatcher(self) -> Dispatcher:
        """Use it for a run that has asked something, since only a journal's runs can."""
        if self._dispatcher is None:
            raise Conflict("this server's runs cannot wait for a verdict")
        return self._dispatcher

    def threads(self, owner: str) -> Threads:
        from meshflow._runs.threads import Threads

        return Threads(self, owner)

    async def start(
        self, job: Job, owner: str, settings: RunOptions, *, attached: bool, durable: bool
    ) -> tuple[str, Runner | None]:
        """Returns the run's id, and its runner if it has one here. `leave` an attached one.

        A repeat of a job's key has no runner. Without `durable`, the client could neither answer a
        pause nor read a resume. So a call that needs approval is denied, and the run is spared the
        cost of a journal, unless that is what lets all of an owner's text be forgotten.
        """
        config, replica = self._config, self.replica
        table = self._tables[0 if durable or "threads" in config.enable else -1]
        if not attached and settings.get("timeout") is None:
            settings["timeout"] = config.background_timeout
        run_id = new_run_id() if job.key is None else keyed_run_id(config.node.name, owner, job.key)
        if job.reused_files:  # a repeat would not find them, since that turn has been replaced
            if job.key is not None and await self._exists(run_id):
                return run_id, None
            job = await self.threads(owner).with_reused_files(job, settings)
        asked, job = job, await self._with_true_history(job, owner)
        job = self._completed(job, settings, attached=attached, durable=durable)
        if job.key is not None and await self._exists(run_id):
            return run_id, None
        attempt = table.new_attempt(run_id, owner, settings, is_attached=attached)
        # This comes before anything is stored, since it finds fault with the settings.
        run = start(config.node, job, with_approver(job, settings), attempt.recorder)
        if config.queue is not None and not (attached or table.needs_log):
            self.dispatcher.pass_on(await self.dispatcher.table.create_due(run_id, owner, job))
            self._after_turn(job)
            return run_id, None
        refusal = None if job.thread is None else replica.refusal_of_turn()
        with replica.slot(run_id, is_limited=refusal is None):
            is_reserved = await table.create(attempt, owner, job, if_first=refusal)
            self._after_turn(job)
            if not is_reserved:
                return run_id, None
            runner = replica.launch(attempt, run, could_pause=durable and table.needs_log)
        if job.message_key and job.thread is None:
            runner.on_first_call = Listing.under(replica.logs, owner, job.message_key).add
        if job.resends_refused:
            refused = RefusedTasks(replica.logs, owner)
            runner.on_refused_task = partial(refused.add, asked.task or "", asked.files)
        return run_id, runner

    async def _exists(self, run_id: str) -> bool:
        """If this replica is creating that run just now, this waits for the outcome."""
        while await self.get(run_id) is None:
            if not self.replica.has(run_id):
                return False
            await anyio.sleep(timings.poll / 50)
        return True

    def _after_turn(self, job: Job) -> None:
        if self._dispatcher is not None and job.may_stop_turns:
            self._dispatcher.look()

    async def retry(self, run: StoredRun) -> None:
        """Resume a run that has failed or was stopped, in the background."""
        if run.table.needs_log:
            raise Conflict("the run is not in the journal, so it cannot be retried")
        table = self.dispatcher.table
        self.dispatcher.pass_on(await table.change(run.row.id, table.rows.retry))

    async def steps(self, run: StoredRun) -> dict[str, Any]:
        """Returns the run's status, error and steps, less what middleware hides from readers."""
        from meshflow._recordings.steps import StepReader

        document = await self._export(run)
        steps = [each.step.to_dict() for each in StepReader(document, as_shown=True).in_order]
        return {"status": run.summary["status"], "error": document.data["error"], "steps": steps}

    async def recording(self, run: StoredRun) -> dict[str, Any]:
        from meshflow._recordings.serving import for_clients

        if (data := for_clients(await self._export(run))) is None:
            raise Conflict(
                "the recording has work that middleware, a tool or a step keeps from clients; "
                f"export it on the server, with `meshflow runs export {run.row.id}`"
            )
        return data

    async def _export(self, run: StoredRun) -> Document:
        from meshflow._recordings.recording import document_of

        if run.table.needs_log:
            raise Conflict("the run is not in a journal, so it has no saved steps")
        try:
            return document_of(await self.dispatcher.table.journal.export(run.row.id))
        except LookupError:
            raise UnknownRun from None

    async def send(self, run_id: str, *inputs: Input) -> None:
        """Put `inputs` in the run's inbox. If they let it go on, it does so in the background."""
        for table in self._tables:
            with suppress(UnknownRun):
                self.replica.obey(row := await table.post(run_id, *inputs))
                await self.replica.hear(run_id)
                return None if table.needs_log else self.dispatcher.pass_on(row)
        raise UnknownRun

    async def send_attached(
        self, run: StoredRun, verdicts: Sequence[Answer], *, answer_is_text: bool
    ) -> Runner | None:
        """Like `send`, but this returns the next attempt's runner if the sender gets to read it."""
        if not verdicts:
            return None
        return await self.dispatcher.send_attached(run.row, verdicts, answer_is_text)

    async def get(self, run_id: str) -> StoredRun | None:
        for table in self._tables if RUN_ID.fullmatch(run_id) else ():
            if (run := await table.read(run_id)) is not None:
                return run
        return None

    async def get_own(self, run_id: str, owner: str) -> StoredRun:
        """Another owner's run is as unknown as one that does not exist."""
        if (run := await self.get(run_id)) is None or run.row.owner != owner:
            raise UnknownRun
        return run

    async def get_by_key(self, key: str, owner: str) -> StoredRun:
        return await self.get_own(keyed_run_id(self._config.node.name, owner, key), owner)

    async def list(self, owner: str, message_key: str) -> Sequence[StoredRun]:
        """Returns the runs that have answered one of the owner's messages, and called a tool."""
        run_ids = await Listing.under(self.replica.logs, owner, message_key).items()
        return [run for run_id in run_ids if (run := await self.get(run_id)) is not None]

    async def listed(
        self, owner: str, *, context: str | None = None, run_id: str | None = None
    ) -> Sequence[Listed]:
        """Returns the owner's runs whose jobs have a `context`, the latest first."""
        if run_id is not None and not RUN_ID.fullmatch(run_id):
            return []
        found = [each for t in self._tables for each in await t.listed(owner, context, run_id)]
        return sorted(found, key=lambda each: (each.updated, each.id), reverse=True)

    def follow(self, run: StoredRun, after: str = "") -> AbstractContextManager[Follower]:
        """Returns a reader's slot. Its follower begins after the event with the id `after`."""
        return self.replica.follower(run, Position.parse(after, run))

    def has_more(self, run: StoredRun, after: str) -> bool:
        """Returns whether any event may yet come after the one with the id `after`."""
        return not (Position.parse(after, run).is_end_of(run) and run.row.has_ended)

    async def until_settled(self, run_id: str) -> StoredRun | None:
        """Wait until the run has paused or ended, on whichever replica."""
        if (run := await self.get(run_id)) is None or run.row.is_settled:
            return run
        with self.follow(run) as follower, follower.scope:
            await follower.until_settled()
            return await self.get(run_id)
        raise ShuttingDown

    async def _with_true_history(self, job: Job, owner: str) -> Job:
        """A client's history may hold a task that was refused, or lack calls that were made."""
        if job.thread is not None:
            return job
        history, notes = job.history, []
        if job.resends_refused:
            history = tuple(await RefusedTasks(self.replica.logs, owner).sift(history))
        for dropped in await self.list(owner, job.message_key) if job.drops_reply else ():
            with suppress(UnknownRun):
                await self.send(dropped.row.id, Stop())
                if (run := await self.until_settled(dropped.row.id)) is None:
                    continue
                if run.table.needs_log:
                    notes += notes_in(await read_log(self.replica.logs, run.row.id))
                else:
                    notes += notes_in(parse_lines(await run.table.read_saved_stream(run.row) or ()))
        if notes:
            history = (*history, Message("user", job.task or ""), *notes)
        return job if history is job.history else attrs.evolve(job, history=history)

    def _completed(self, job: Job, settings: RunOptions, *, attached: bool, durable: bool) -> Job:
        """The server's own history and thread replace the client's, and its files come first."""
        node, task, inputs = self._config.node, job.task, job.inputs
        if isinstance(node, Crew):
            given = {**({} if task is None else {"task": task}), **(inputs or {})}
            if missing := missing_inputs(node, given):
                raise InvalidInput(f"`inputs` lacks {missing}")
            inputs = {key: str(value) for key, value in given.items()}
            task, _ = work_of(node, inputs)
        elif inputs is not None:
            raise InvalidInput("`inputs` is for a Crew; send `task`")
        elif not ((task := task or "").strip() or job.files):
            raise InvalidInput("without `files`, `task` is required, and must not be blank")
        chosen: dict[str, Any] = {key: settings.get(key) for key in _OF_A_TURN if settings.get(key)}
        if (
            chosen.get("thread") and not durable
        ):  # its client has the conversation, and sends it whole
            chosen, settings["thread"] = {}, None
        elif chosen.get("thread"):
            job = attrs.evolve(
                job, history=(), message_key="" if job.thread is None else job.message_key
            )
        elif job.thread is None:
            chosen = {}
        return attrs.evolve(
            job,
            **chosen,
            is_background=not attached,
            can_answer=durable,
            takes_messages="messages" in self._config.enable,
            task=task,
            inputs=inputs,
            history=settings.get("history", job.history),
            files=(*checked_files(settings.get("files", ())), *job.files),
            timeout=settings.get("timeout"),
        )


@asynccontextmanager
async def open_runs(config: ServiceConfig) -> AsyncIterator[Runs]:
    """Leaving the block stops the runs, or suspends those that another process can resume."""
    async with AsyncExitStack() as stack:
        journal, queue, dispatcher = config.journal, None, None
        # These come before any task group, which would wrap a failure to start.
        if config.can_pause:
            journal = journal or stack.enter_context(Journal(":memory:", ttl=MEMORY_TTL))
            await writer_of(journal).database.run(create_served_tables)
            writer_of(journal).has_thread_tables = True
            if "a2a" in config.enable:
                await writer_of(journal).database.run(create_listed_tables)
        if config.queue is not None:
            queue = await stack.enter_async_context(open_queue(config.queue))
        replica = await stack.enter_async_context(open_replica(config))
        if journal is not None:
            from meshflow._runs.dispatcher import open_dispatcher

            dispatcher = await stack.enter_async_context(open_dispatcher(replica, journal, queue))
        yield Runs(replica, dispatcher)
