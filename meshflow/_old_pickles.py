"""A pickle names the module of each class, and the first release wrote private names there.

Each of those names stays importable, as an alias of the module that has its classes now.
"""

import sys

from meshflow._data import chunks, errors, messages, results, usage
from meshflow._nodes.chat import rules
from meshflow.models import _base as models_base
from meshflow.tools import _base as tools_base

_MOVED = {
    "meshflow.chunks": chunks,
    "meshflow.errors": errors,
    "meshflow.messages": messages,
    "meshflow.models.base": models_base,
    "meshflow.nodes.groupchat": rules,
    "meshflow.results": results,
    "meshflow.tools.base": tools_base,
    "meshflow.usage": usage,
}


def register_aliases() -> None:
    sys.modules.update(_MOVED)
