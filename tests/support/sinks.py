"""Emits of a user's own making."""


class Collector:
    """Keeps the text, and passes nothing on."""

    def __init__(self):
        self.text = ""

    async def __call__(self, text):
        self.text += text

    async def reasoning(self, text):
        pass

    def count(self, **totals):
        pass

    @property
    def started(self):
        return bool(self.text)

    async def reset(self, error):
        self.text = ""


class Through(Collector):
    """Passes on `await change(text)`."""

    def __init__(self, emit, change):
        super().__init__()
        self._emit, self._change = emit, change

    async def __call__(self, text):
        await super().__call__(text)
        await self._emit(await self._change(text))


async def upper(text):
    return text.upper()
