"""Running a parallel crew's tasks as their inputs become ready."""

from __future__ import annotations

import graphlib
import heapq
from collections.abc import Awaitable, Callable, Iterable, Sequence

from meshflow._steps.settings import NodeContext


async def perform_as_ready(
    ctx: NodeContext,
    perform: Callable[[int], Awaitable[None]],
    needs: Sequence[Iterable[int]],
    limit: int | None,
) -> None:
    """Perform each index once those that it needs are done. Of those ready, the lowest is first."""
    graph = graphlib.TopologicalSorter(dict(enumerate(needs)))
    graph.prepare()
    ready: list[int] = []
    free = limit or len(needs)

    def start_ready() -> None:
        nonlocal free
        for index in graph.get_ready():
            heapq.heappush(ready, index)
        while ready and free:
            free -= 1
            group.start(perform_and_go_on, heapq.heappop(ready))

    async def perform_and_go_on(index: int) -> None:
        nonlocal free
        await perform(index)
        free += 1
        graph.done(index)
        start_ready()

    async with ctx.open_group() as group:
        start_ready()
