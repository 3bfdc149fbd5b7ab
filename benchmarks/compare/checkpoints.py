"""LangGraph's side of `benchmarks.durable`: `python -m benchmarks.compare.checkpoints NAME TURNS`.

The set-ups named `agent` call a chat model and a tool, as meshflow's side does. In the `bare` ones
a node returns a ready message, so that little but the checkpointer is counted.
"""

import asyncio
import itertools
import json
import sys
import tempfile
import time
from functools import partial, wraps
from pathlib import Path
from typing import Annotated, TypedDict

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.tools import tool
from langgraph.channels.delta import DeltaChannel
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.func import entrypoint, task
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode


def extend(messages, writes):
    return [*messages, *itertools.chain(*writes)]


class DeltaState(TypedDict):
    # No snapshot is taken within the run, which is the cheapest and the smallest.
    messages: Annotated[list, DeltaChannel(extend, snapshot_frequency=1000)]


def reply(number):
    call = {"name": "read", "args": {}, "id": f"call_{number}"}
    return AIMessage(f"{number:04}" * 250, tool_calls=[call])


def result(number):
    return ToolMessage(f"{number:05}" * 200, tool_call_id=f"call_{number}")


def as_async(fn):
    @wraps(fn)
    async def call(*arguments):
        return fn(*arguments)

    return call


class Looping(BaseChatModel):
    _llm_type = "looping"

    def _generate(self, messages, *_, **__):
        return ChatResult(generations=[ChatGeneration(message=reply(len(messages)))])

    async def _agenerate(self, messages, *_, **__):
        return self._generate(messages)


def read() -> str:
    """Read a page."""
    return "01234" * 200


def agent_nodes(is_async):
    chat = Looping()

    def model(state):
        return {"messages": [chat.invoke(state["messages"])]}

    async def async_model(state):
        return {"messages": [await chat.ainvoke(state["messages"])]}

    if is_async:
        return async_model, ToolNode([tool(as_async(read))])
    return model, ToolNode([tool(read)])


def bare_nodes(is_async):
    def model(state):
        return {"messages": [reply(len(state["messages"]))]}

    def tools(state):
        return {"messages": [result(len(state["messages"]) - 1)]}

    return (as_async(model), as_async(tools)) if is_async else (model, tools)


def graph(nodes, state, turns, saver, is_async):
    def route(state):
        return END if len(state["messages"]) > 2 * turns else "model"

    model, tools = nodes(is_async)
    builder = StateGraph(state).add_node("model", model).add_node("tools", tools)
    builder.add_edge(START, "model").add_edge("model", "tools")
    builder.add_conditional_edges("tools", as_async(route) if is_async else route)
    return builder.compile(checkpointer=saver)


def functional(_, turns, saver, is_async):
    steps = [task(as_async(fn) if is_async else fn) for fn in (reply, result)]

    def loop(state):
        return len([step(number).result() for number in range(turns) for step in steps])

    async def async_loop(state):
        return len([await step(number) for number in range(turns) for step in steps])

    return entrypoint(checkpointer=saver)(async_loop if is_async else loop)


SET_UPS = {
    "agent, MessagesState": (partial(graph, agent_nodes), MessagesState),
    "agent, DeltaChannel": (partial(graph, agent_nodes), DeltaState),
    "bare, DeltaChannel": (partial(graph, bare_nodes), DeltaState),
    "bare, functional API": (functional, None),
}


def measure(build, state, turns, is_async, durability):
    config = {"configurable": {"thread_id": "1"}, "recursion_limit": 10_000}
    arguments = {"messages": [HumanMessage("go")]}, config

    async def run_async(path):
        async with AsyncSqliteSaver.from_conn_string(path) as saver:
            await saver.setup()
            runnable, start = build(state, turns, saver, True), time.process_time()
            await runnable.ainvoke(*arguments, durability=durability)
            return time.process_time() - start

    def run_sync(path):
        with SqliteSaver.from_conn_string(path) as saver:
            saver.setup()
            runnable, start = build(state, turns, saver, False), time.process_time()
            runnable.invoke(*arguments, durability=durability)
            return time.process_time() - start

    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder, "checkpoints.db"))
        seconds = asyncio.run(run_async(path)) if is_async else run_sync(path)
        return seconds, sum(each.stat().st_size for each in Path(folder).iterdir())


if __name__ == "__main__":
    turns, figures = int(sys.argv[2]), {}
    for name, (build, state) in SET_UPS.items():
        for is_async, durability in itertools.product((False, True), ("sync", "async")):
            measure(build, state, 2, is_async, durability)  # to warm up
            label = f"{name}, {'Async' * is_async}SqliteSaver, durability={durability}"
            figures[label] = measure(build, state, turns, is_async, durability)
    print(json.dumps(figures))
