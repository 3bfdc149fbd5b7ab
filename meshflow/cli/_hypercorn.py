"""Workarounds that change Hypercorn itself, which only the command may do: it owns the process."""

from __future__ import annotations

from typing import Any


def mend_http2() -> None:
    """Works around two faults in Hypercorn 0.18, and can go once they are fixed.

    It forgets a stream once its response has ended. A later part of the request's body then fails
    the connection, with the runs on all its other streams. And a response waits for good for its
    buffer to be sent, if the connection has closed.
    """
    from hypercorn import protocol
    from hypercorn.protocol.h2 import H2Protocol

    class Ended:
        async def handle(self, event: object) -> None:
            pass

    class Streams(dict[int, Any]):
        def __missing__(self, stream_id: int) -> Ended:
            return Ended()

    class Protocol(H2Protocol):
        def __init__(self, *arguments: Any) -> None:
            super().__init__(*arguments)
            self.streams = Streams()

        async def handle(self, event: Any) -> None:
            await super().handle(event)
            if self.closed:
                for buffer in list(self.stream_buffers.values()):
                    await buffer.close()

    vars(protocol).update(H2Protocol=Protocol)


def isolate_connections() -> None:
    """Works around a fault in Hypercorn 0.18, and can go once that is fixed.

    On trio an error in one connection ends the server, and any client can cause one, such as with
    a path over HTTP/2 that is not ASCII.
    """
    from hypercorn.trio import run, tcp_server

    from meshflow._runs.errors import log_failure

    class Connection(tcp_server.TCPServer):
        async def run(self) -> None:
            try:
                await super().run()
            except* Exception as error:
                log_failure("a connection", error)

    vars(run).update(TCPServer=Connection)
