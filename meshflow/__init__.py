"""Stream teams of LLM agents on asyncio or trio. However you leave a stream, everything stops."""

import typing as _typing

from meshflow._data.chunks import StreamChunk
from meshflow._data.citations import Citation
from meshflow._data.errors import (
    Blocked,
    BudgetExceeded,
    MeshflowError,
    ModelError,
    OutputError,
    RunEnded,
    RunTimeout,
    ToolError,
)
from meshflow._data.files import File
from meshflow._data.messages import Message, ToolCall
from meshflow._data.results import Result
from meshflow._data.searches import WebSearch
from meshflow._data.usage import Usage
from meshflow._data.verdicts import Approve, Deny
from meshflow._engine.stream import Stream
from meshflow._http.connections import Connections
from meshflow._nodes.agent import Agent
from meshflow._nodes.chat.manager import GroupChatManager
from meshflow._nodes.chat.rules import ChatMessage, GroupChat
from meshflow._nodes.contexts import AgentContext, FlowContext
from meshflow._nodes.crew.crew import Crew
from meshflow._nodes.crew.task import Task
from meshflow._nodes.flow import Flow
from meshflow._nodes.node import Node
from meshflow._nodes.options import RunOptions
from meshflow._nodes.team import Team
from meshflow._nodes.toolsets import ClientTools, Toolset
from meshflow._old_pickles import register_aliases as _register_aliases
from meshflow._steps.budget import Budget
from meshflow._util.exports import export_all as _export_all
from meshflow.tools._context import ToolContext
from meshflow.tools._function import tool

if _typing.TYPE_CHECKING:
    from meshflow._nodes.remote.agent import RemoteAgent

__all__ = [
    "Agent",
    "AgentContext",
    "Approve",
    "Blocked",
    "Budget",
    "BudgetExceeded",
    "ChatMessage",
    "Citation",
    "ClientTools",
    "Connections",
    "Crew",
    "Deny",
    "File",
    "Flow",
    "FlowContext",
    "GroupChat",
    "GroupChatManager",
    "MeshflowError",
    "Message",
    "ModelError",
    "Node",
    "OutputError",
    "RemoteAgent",
    "Result",
    "RunEnded",
    "RunOptions",
    "RunTimeout",
    "Stream",
    "StreamChunk",
    "Task",
    "Team",
    "ToolCall",
    "ToolContext",
    "ToolError",
    "Toolset",
    "Usage",
    "WebSearch",
    "tool",
]

_export_all(__name__)
_register_aliases()

if not _typing.TYPE_CHECKING:

    def __getattr__(name):
        """`RemoteAgent` is imported on first use, since it loads an HTTP client."""
        if name != "RemoteAgent":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from meshflow._nodes.remote.agent import RemoteAgent
        from meshflow._util.exports import export

        export(__name__, globals().setdefault(name, RemoteAgent))
        return RemoteAgent
