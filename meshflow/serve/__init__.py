"""Runs over HTTP. This needs the `serve` extra, and `meshflow.serve.redis` the `redis` extra."""

from meshflow._util.exports import export_all
from meshflow._util.extras import needing_extra

with needing_extra("serve"):
    from meshflow._runs.memory import MemoryStore
    from meshflow.serve._app import App
    from meshflow.serve._config import RunSettings
    from meshflow.serve._stream_response import StreamResponse

__all__ = ["App", "MemoryStore", "RunSettings", "StreamResponse"]

export_all(__name__)
