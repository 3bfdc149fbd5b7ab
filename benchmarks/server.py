"""A Chat Completions server on loopback, in a process of its own so that its CPU is not counted.

`POST /TOKENS/RATE/v1/chat/completions` streams TOKENS tokens, RATE a second (0: all at once).
With `/models/NAME:streamGenerateContent` in place of `/chat/completions`, it speaks as Gemini does.
`GET /open` gives the number of replies under way.
"""

import asyncio
import json
import resource
import subprocess
import sys
from contextlib import contextmanager, suppress

HEADERS = (
    b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
)


def http_chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


def frame(choices, **fields):
    data = {
        "id": "chatcmpl-0123456789abcdefghijklmnopqrs",
        "object": "chat.completion.chunk",
        "created": 1700000000,
        "model": "bench",
        "choices": choices,
        **fields,
    }
    return http_chunk(b"data: " + json.dumps(data, separators=(",", ":")).encode() + b"\n\n")


def delta(finish_reason=None, **fields):
    return frame([{"index": 0, "delta": fields, "logprobs": None, "finish_reason": finish_reason}])


OPENING = delta(role="assistant", content="")
TOKEN = delta(content=" word")


def ending(tokens):
    usage = {"prompt_tokens": 10, "completion_tokens": tokens, "total_tokens": tokens + 10}
    return delta("stop") + frame([], usage=usage) + http_chunk(b"data: [DONE]\n\n") + b"0\r\n\r\n"


def gemini_event(text, tokens, **candidate):
    """Each of Gemini's events repeats the counts, and ends its lines in CRLF."""
    content = {"parts": [{"text": text}], "role": "model"}
    counts = {
        "promptTokenCount": 10,
        "candidatesTokenCount": tokens,
        "totalTokenCount": tokens + 10,
        "promptTokensDetails": [{"modality": "TEXT", "tokenCount": 10}],
    }
    data = {
        "candidates": [{"content": content, **candidate, "index": 0}],
        "usageMetadata": counts,
        "modelVersion": "gemini-bench",
        "responseId": "0123456789abcdefghijklm",
    }
    return http_chunk(b"data: " + json.dumps(data).encode() + b"\r\n\r\n")


def gemini_ending(tokens):
    return gemini_event("", tokens, finishReason="STOP") + b"0\r\n\r\n"


CHAT = OPENING, TOKEN, ending
GEMINI = b"", gemini_event(" word", 100), gemini_ending


def whole(data):
    return HEADERS + http_chunk(json.dumps(data).encode()) + b"0\r\n\r\n"


async def read_request(reader):
    """Read the next request, and return its path and body."""
    head = (await reader.readuntil(b"\r\n\r\n")).decode("latin-1").lower()
    length = head.partition("content-length:")[2].partition("\r\n")[0] or 0
    return head.split()[1], await reader.readexactly(int(length))


class Server:
    def __init__(self):
        self.open = 0

    async def serve(self, reader, writer):
        with suppress(OSError, asyncio.IncompleteReadError):
            while True:
                path, _ = await read_request(reader)
                if path == "/open":
                    writer.write(whole(self.open))
                    continue
                self.open += 1
                try:
                    protocol = GEMINI if "/models/" in path else CHAT
                    await self.reply(writer, *map(int, path.split("/")[1:3]), protocol)
                finally:
                    self.open -= 1
        writer.close()

    async def reply(self, writer, tokens, rate, protocol=CHAT):
        opening, token, ending = protocol
        writer.write(HEADERS + opening)
        batch = 1 if rate else 100
        for sent in range(0, tokens, batch):
            if rate:
                await asyncio.sleep(1 / rate)
            writer.write(token * min(batch, tokens - sent))
            await writer.drain()
        writer.write(ending(tokens))


async def listen(serve, tls=None):
    async with await asyncio.start_server(serve, "127.0.0.1", 0, backlog=4096, ssl=tls) as server:
        print(server.sockets[0].getsockname()[1], flush=True)
        await asyncio.to_thread(sys.stdin.read)  # until the parent is gone


@contextmanager
def running(module="benchmarks.server", *arguments):
    """Start the server, and give its address."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 10_000) if most > 0 else 10_000, most))
    command = [sys.executable, "-m", module, *arguments]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            yield f"http://127.0.0.1:{int(process.stdout.readline())}"
        finally:
            process.terminate()


if __name__ == "__main__":
    asyncio.run(listen(Server().serve))
