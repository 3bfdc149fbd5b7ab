"""Stream teams of LLM agents on asyncio or trio. However you leave a stream, everything stops."""

from meshflow.budget import Budget
from meshflow.chunks import StreamChunk
from meshflow.engine.stream import Stream
from meshflow.errors import (
    BudgetExceeded,
    MeshflowError,
    ModelError,
    OutputError,
    RunTimeout,
    ToolError,
)
from meshflow.messages import Message, ToolCall
from meshflow.nodes.agent import Agent
from meshflow.nodes.crew import Crew
from meshflow.nodes.flow import Flow, FlowContext
from meshflow.nodes.groupchat import ChatMessage, GroupChat
from meshflow.nodes.manager import GroupChatManager
from meshflow.nodes.node import Node, RunOptions
from meshflow.nodes.task import Task
from meshflow.nodes.team import Team
from meshflow.results import Result
from meshflow.tools.base import ToolContext
from meshflow.tools.function import tool
from meshflow.usage import Usage

__all__ = [
    "Agent",
    "Budget",
    "BudgetExceeded",
    "ChatMessage",
    "Crew",
    "Flow",
    "FlowContext",
    "GroupChat",
    "GroupChatManager",
    "MeshflowError",
    "Message",
    "ModelError",
    "Node",
    "OutputError",
    "Result",
    "RunOptions",
    "RunTimeout",
    "Stream",
    "StreamChunk",
    "Task",
    "Team",
    "ToolCall",
    "ToolContext",
    "ToolError",
    "Usage",
    "tool",
]
