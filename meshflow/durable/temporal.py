"""Background runs on Temporal's workers. This needs the `temporal` extra."""

from __future__ import annotations

import inspect
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from datetime import timedelta
from typing import Any

import anyio
from anyio.from_thread import BlockingPortal

from meshflow._data.errors import describe
from meshflow._journal.queue import Attempts, OpenQueue, QueueError, RunQueue
from meshflow._util import checks
from meshflow._util.environment import environment, tidy
from meshflow._util.extras import needing_extra
from meshflow._util.redaction import redact
from meshflow._util.task_group import TaskGroup

with needing_extra("temporal"):
    from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
    from temporalio.client import Client, WorkflowHandle
    from temporalio.exceptions import WorkflowAlreadyStartedError
    from temporalio.service import RPCError, RPCStatusCode
    from temporalio.worker import UnsandboxedWorkflowRunner, Worker

    from meshflow.durable._activities import HEARTBEAT_SECONDS, Activities, asyncio_thread, call
    from meshflow.durable._workflow import STOPPED_IN_JOURNAL, WAKE, WORKFLOW, RunWorkflow

__all__ = ["TemporalQueue"]

CALL_SECONDS = 10


class TemporalQueue(RunQueue):
    """An App's `queue=`: Temporal hands its background runs to `meshflow worker` processes.

    Args:
        address: The server's `host:port`.
        namespace: One that exists.
        task_queue: Each App needs its own.
        connect: Passed to the SDK's `Client.connect`, such as `tls=`. Without `api_key=`, the key
            is `$TEMPORAL_API_KEY`.
    """

    def __init__(
        self,
        address: str,
        *,
        namespace: str = "default",
        task_queue: str = "meshflow",
        **connect: Any,
    ) -> None:
        self._address = tidy(checks.instance("address", address, str)).rstrip("/")
        if not re.fullmatch(r"([\w.-]+|\[[\da-fA-F:.]+\]):\d{1,5}", self._address):
            raise ValueError("Temporal's address must be host:port, such as localhost:7233")
        self._namespace = _name("namespace", namespace)
        self._task_queue = _name("task_queue", task_queue)
        if unknown := connect.keys() - inspect.signature(Client.connect).parameters.keys():
            raise TypeError(f"Temporal's Client.connect has no keyword {min(unknown)!r}")
        self._connect = connect

    def __repr__(self) -> str:
        names = f"namespace={self._namespace!r}, task_queue={self._task_queue!r}"
        return f"TemporalQueue({self._address!r}, {names})"

    def _at(self, address: str | None, task_queue: str | None) -> TemporalQueue:
        return TemporalQueue(
            self._address if address is None else address,
            namespace=self._namespace,
            task_queue=self._task_queue if task_queue is None else task_queue,
            **self._connect,
        )

    @asynccontextmanager
    async def _open(self) -> AsyncIterator[OpenQueue]:
        settings = {"api_key": environment("TEMPORAL_API_KEY") or None, **self._connect}
        async with asyncio_thread("meshflow temporal") as sdk_loop:
            queue = _OpenTemporal(sdk_loop, self._address, self._task_queue, settings["api_key"])
            await queue.connect(namespace=self._namespace, **settings)
            yield queue


def _name(what: str, name: str) -> str:
    if not (name := tidy(checks.instance(what, name, str))):
        raise ValueError(f"{what} must not be blank")
    return name


def _workflow_id(run_id: str) -> str:
    return f"meshflow-{run_id}"


class _OpenTemporal:
    """The SDK has a thread to itself, so the App may use trio, and may keep its own loop busy."""

    _client: Client

    def __init__(
        self, sdk_loop: BlockingPortal, address: str, task_queue: str, api_key: str | None
    ) -> None:
        self._sdk_loop = sdk_loop
        self._address = address
        self._task_queue = task_queue
        self._secrets = [api_key] if api_key else []

    async def connect(self, **settings: Any) -> None:
        async def connect() -> None:
            self._client = client = await Client.connect(self._address, **settings)
            # A wrong namespace or key should fail the start.
            request = DescribeNamespaceRequest(namespace=client.namespace)
            await client.workflow_service.describe_namespace(request)

        await self._call(connect, CALL_SECONDS)

    async def tell(self, run_id: str, *, is_stopped: bool) -> None:
        async def signal() -> None:
            handle = await self._start(run_id, WAKE)
            if is_stopped:
                await handle.cancel(reason=STOPPED_IN_JOURNAL)

        await self._call(signal, CALL_SECONDS)

    async def ensure(self, run_id: str) -> None:
        async def start() -> None:
            with suppress(WorkflowAlreadyStartedError):
                await self._start(run_id, None)

        await self._call(start, CALL_SECONDS)

    async def drop(self, run_id: str) -> None:
        async def terminate() -> None:
            try:
                handle = self._client.get_workflow_handle(_workflow_id(run_id))
                await handle.terminate(reason="forgotten")
            except RPCError as error:
                if error.status != RPCStatusCode.NOT_FOUND:
                    raise

        await self._call(terminate, CALL_SECONDS)

    async def _start(self, run_id: str, signal: str | None) -> WorkflowHandle[Any, Any]:
        """With a `signal`, a workflow that is running already gets that instead."""
        return await self._client.start_workflow(
            WORKFLOW,
            run_id,
            id=_workflow_id(run_id),
            task_queue=self._task_queue,
            start_signal=signal,
            task_timeout=timedelta(seconds=5),
        )

    async def work(
        self, attempts: Attempts, max_runs: int, until: Callable[[], Awaitable[object]]
    ) -> None:
        async def stop_when_told(worker: Worker) -> None:
            await call(app_loop, until)
            await worker.shutdown()

        async def run_worker() -> None:
            worker = self._worker(Activities(attempts, app_loop), max_runs)
            async with TaskGroup() as tasks:
                tasks.start_soon(stop_when_told, worker, name="meshflow worker's end")
                await worker.run()

        failure = None
        async with BlockingPortal() as app_loop:
            try:
                await self._call(run_worker, None)
            except QueueError as error:  # the portal's task group would wrap it
                failure = error
        if failure is not None:
            raise failure

    def _worker(self, activities: Activities, max_runs: int) -> Worker:
        return Worker(
            self._client,
            task_queue=self._task_queue,
            workflows=[RunWorkflow],
            activities=[activities.attempt, activities.stop],
            max_concurrent_activities=max_runs,
            # The sandbox guards against code that is not deterministic, at a cost for each run.
            workflow_runner=UnsandboxedWorkflowRunner(),
            max_heartbeat_throttle_interval=timedelta(seconds=HEARTBEAT_SECONDS),
            # How long a workflow waits for the worker that last had it, which may be dead.
            sticky_queue_schedule_to_start_timeout=timedelta(seconds=2),
            # Attempts suspend themselves at a shutdown, and have their own limit for that.
            graceful_shutdown_timeout=timedelta(minutes=5),
        )

    async def _call(self, fn: Callable[[], Awaitable[None]], seconds: float | None) -> None:
        try:
            with anyio.fail_after(seconds):
                return await call(self._sdk_loop, fn)
        except TimeoutError:
            cause = f"it has not answered for {seconds} s"
        except Exception as error:
            cause = redact(describe(error), self._secrets)
        raise QueueError(f"Temporal at {self._address} cannot be used: {cause}")
