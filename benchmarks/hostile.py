"""The benchmark server, with the habits of a real one.

The first part of the path picks a habit. `GET /closed` gives the monotonic times at which clients
left the `hang` replies since it was last asked, and `GET /open` the number of open connections.
"""

import asyncio
import random
import time
from collections import deque
from contextlib import suppress

from benchmarks.server import HEADERS, OPENING, TOKEN, ending, listen, read_request, whole

BUSY = b"HTTP/1.1 429 Busy\r\nretry-after-ms: 1\r\ncontent-length: 2\r\n\r\n{}"
MIXTURE = {"answer": 85, "busy": 7, "drop": 3, "cut": 3, "hang": 2}


class Server:
    def __init__(self):
        self.connections = 0
        self.closed = deque(maxlen=10_000)
        self.random = random.Random(0)

    async def serve(self, reader, writer):
        self.connections += 1
        with suppress(OSError, asyncio.IncompleteReadError):
            while await self.reply((await read_request(reader))[0].split("/")[1], reader, writer):
                pass
        self.connections -= 1
        writer.close()

    async def reply(self, habit, reader, writer):
        """Returns whether to keep the connection."""
        if habit == "mixture":
            (habit,) = self.random.choices(list(MIXTURE), list(MIXTURE.values()))
        match habit:
            case "open":
                writer.write(whole(self.connections - 1))
            case "closed":
                writer.write(whole(list(self.closed)))
                self.closed.clear()
            case "answer":
                writer.write(HEADERS + OPENING + TOKEN * 5 + ending(5))
            case "busy":
                writer.write(BUSY)
            case "cut":
                writer.write(HEADERS + OPENING + TOKEN * 2)
            case "hang":
                writer.write(HEADERS + OPENING + TOKEN)
                await reader.read()
                self.closed.append(time.monotonic())
            case "endless":
                writer.write(HEADERS + OPENING)
                while True:
                    writer.write(TOKEN * 100)
                    await writer.drain()
        return habit in ("open", "closed", "answer", "busy")


if __name__ == "__main__":
    asyncio.run(listen(Server().serve))
