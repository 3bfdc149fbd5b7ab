"""Checks for guards, and models that stream given pieces."""

import anyio

from meshflow.models import Model, Reply


async def allow(ctx, text):
    await anyio.lowlevel.checkpoint()
    return True


def refusing(phrase):
    async def check(ctx, text):
        await anyio.lowlevel.checkpoint()
        return phrase not in text or "not that"

    return check


class Gated:
    """A check that records its texts, and gives `verdict` once it has been opened."""

    def __init__(self, verdict=True):
        self.texts, self.cancelled, self.verdict = [], 0, verdict
        self.opened = anyio.Event()

    async def __call__(self, ctx, text):
        self.texts.append(text)
        try:
            await self.opened.wait()
        except anyio.get_cancelled_exc_class():
            self.cancelled += 1
            raise
        return self.verdict


class Thought(str):
    """A piece of reasoning."""


class Pieces(Model):
    """Sends the same pieces for each request. One may be an exception, or a function to await."""

    def __init__(self, *pieces, **reply):
        self.sent = 0
        self._pieces, self._reply = pieces, Reply(**reply)

    async def generate(self, request, emit):
        for piece in self._pieces:
            if isinstance(piece, BaseException):
                raise piece
            if callable(piece):
                await piece()
            else:
                self.sent += len(piece)
                await (emit.reasoning if isinstance(piece, Thought) else emit)(str(piece))
        return self._reply


def said(chunks, kind="token"):
    return "".join(chunk.content for chunk in chunks if chunk.kind == kind)
