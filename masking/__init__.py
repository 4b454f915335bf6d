"""Constrained decoding of tool calls: mask tools instead of removing them.

The names below are the whole public API. Those that need torch load on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from masking.choice import Choice
from masking.errors import MaskingError
from masking.loading import collector_paused
from masking.turn import (
    ArgumentsDelta,
    CallEnd,
    CallStart,
    ReasoningDelta,
    RejectedCall,
    TextDelta,
    ToolCall,
    Turn,
)

if TYPE_CHECKING:
    from masking.agent.conversation import Conversation
    from masking.agent.policy import Policy
    from masking.agent.workspace import Workspace
    from masking.backends.llamacpp.backend import LlamaCpp
    from masking.backends.remote.server import Server
    from masking.backends.transformers.backend import Local
    from masking.evaluation.reader import load_cases
    from masking.evaluation.report import Report
    from masking.evaluation.run import evaluate
    from masking.mask import ToolMask
    from masking.tools.catalog import Tool
    from masking.tools.deferred import defer, tool_search
    from masking.tools.files import load_tools
    from masking.tools.mcp import mcp_tools

__version__ = "0.2.0"
__all__ = [
    "ArgumentsDelta",
    "CallEnd",
    "CallStart",
    "Choice",
    "Conversation",
    "LlamaCpp",
    "Local",
    "MaskingError",
    "Policy",
    "ReasoningDelta",
    "RejectedCall",
    "Report",
    "Server",
    "TextDelta",
    "Tool",
    "ToolCall",
    "ToolMask",
    "Turn",
    "Workspace",
    "defer",
    "evaluate",
    "load_cases",
    "load_tools",
    "mcp_tools",
    "tool_search",
]

_HOMES = {
    "Conversation": "agent.conversation",
    "LlamaCpp": "backends.llamacpp.backend",
    "Local": "backends.transformers.backend",
    "Policy": "agent.policy",
    "Report": "evaluation.report",
    "Server": "backends.remote.server",
    "Tool": "tools.catalog",
    "ToolMask": "mask",
    "Workspace": "agent.workspace",
    "defer": "tools.deferred",
    "evaluate": "evaluation.run",
    "load_cases": "evaluation.reader",
    "load_tools": "tools.files",
    "mcp_tools": "tools.mcp",
    "tool_search": "tools.deferred",
}

if not TYPE_CHECKING:  # A type checker would take it to mean that any name exists.

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'masking' has no attribute {name!r}")
        with collector_paused():
            return getattr(import_module(f"masking.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
