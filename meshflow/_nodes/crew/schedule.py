"""Running a parallel crew's tasks as their inputs become ready."""

from __future__ import annotations

import graphlib
import heapq
from collections.abc import Awaitable, Callable, Iterable, Sequence

from meshflow._engine.activity import Slots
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
    places = Slots(None if limit is None or limit >= len(needs) else limit)

    def start_ready() -> None:
        for index in graph.get_ready():
            heapq.heappush(ready, index)
            group.start(perform_lowest, places)

    async def perform_lowest(places: Slots) -> None:
        async with places.hold():
            index = heapq.heappop(ready)
            await perform(index)
            graph.done(index)
            start_ready()

    async with ctx.open_group() as group:
        start_ready()
