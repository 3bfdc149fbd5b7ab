from contextlib import aclosing

from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph


def build(url, agents):
    model = ChatOpenAI(model="bench", base_url=url, api_key="none")

    async def agent(state):
        return {"messages": [await model.ainvoke(state["messages"])]}

    graph = StateGraph(MessagesState)
    for number in range(agents):
        graph.add_node(f"agent{number}", agent)
        graph.add_edge(START, f"agent{number}")
    return [graph.compile()]


async def read(graph, reader):
    task = {"messages": [("user", "go")]}
    async with aclosing(graph.astream(task, stream_mode="messages", version="v2")) as parts:
        async for part in parts:
            message, _ = part["data"]
            if await reader(message.content):
                break
