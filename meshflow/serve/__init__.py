"""Runs over HTTP. This needs the `serve` extra, and `meshflow.serve.redis` the `redis` extra."""

from meshflow.errors import needing_extra

with needing_extra("serve"):
    from meshflow.serve.app import App, RunSettings
    from meshflow.serve.memory import MemoryStore
    from meshflow.serve.response import StreamResponse

__all__ = ["App", "MemoryStore", "RunSettings", "StreamResponse"]
