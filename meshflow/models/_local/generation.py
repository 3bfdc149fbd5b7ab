"""One reply of a local model, as a series of short blocking steps."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from meshflow._data.messages import Message
from meshflow.models._local.loading import Loaded
from meshflow.models._local.prompt import Prompt

TOP_K = 40

# Small models fall into loops unless the tokens that they have just written are made less likely.
REPEAT_PENALTY = 1.15
REPEAT_WINDOW = 128

INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


class Generation:
    """Call `begin`, then `step` until there is a `finish_reason`: from any thread, in turn."""

    _prompt: Prompt

    def __init__(self, model: Loaded, max_tokens: int, temperature: float) -> None:
        self.input_tokens = 0
        self.output_tokens = 0
        self.finish_reason: str | None = None
        self._model = model
        self._max_tokens = max_tokens
        self._temperature = temperature
        self._recent: deque[int] = deque(maxlen=REPEAT_WINDOW)
        self._cache: Any = None
        self._decoder = Decoder(partial(model.tokenizer.decode, clean_up_tokenization_spaces=False))

    def begin(self, messages: Sequence[Message]) -> None:
        self._prompt = Prompt(self._model, messages)

    def step(self) -> str:
        """Prepare one image, or make one forward pass. Returns the text that it completes."""
        import torch

        model, prompt = self._model, self._prompt
        if prompt.images_left:
            prompt.add_image()
            return ""
        piece, tensors = prompt.pieces.popleft() if prompt.pieces else ([], {})
        with torch.inference_mode():
            ids = torch.tensor([piece or [self._recent[-1]]])
            cache = {model.cache_name: self._cache}
            output = model.network(ids, use_cache=True, **cache, **tensors)
            self._cache = output[model.cache_name]
            self.input_tokens += len(piece)
            if prompt.pieces:
                return ""
            token = self._choose(output.logits[0, -1].float())
        self._recent.append(token)
        self.output_tokens += 1
        text = ""
        if token in self._model.stop_ids:
            self.finish_reason = "stop"
        else:
            if token not in self._model.special_tokens:
                text = self._decoder.add(token)
            is_full = prompt.size + self.output_tokens == model.context
            if is_full or self.output_tokens >= self._max_tokens:
                self.finish_reason = "length"
        return text if self.finish_reason is None else text + self._decoder.finish()

    def _choose(self, logits: Any) -> int:
        recent = list(set(self._recent))
        repeats = logits[recent]
        logits[recent] = (repeats / REPEAT_PENALTY).minimum(repeats * REPEAT_PENALTY)
        if not self._temperature:
            return int(logits.argmax())
        best, tokens = logits.topk(min(TOP_K, len(logits)))
        weights = ((best - best[0]).double() / self._temperature).softmax(0)
        return int(tokens[weights.multinomial(1)])


class Decoder:
    """Turns tokens into text in whole characters, looking at only the last few each time.

    A token may end within a character, and how it is spelled may depend on the one before it.
    So the window is the tokens last sent, followed by those that are still held back.
    """

    MAX_WINDOW = 32
    MAX_CHARACTER = 4  # bytes, and so tokens

    def __init__(self, decode: Callable[[list[int]], str]) -> None:
        self._decode = decode
        self._window: list[int] = []
        self._sent_tokens = 0
        self._sent_characters = 0

    def add(self, token: int) -> str:
        self._window.append(token)
        text = self._decode(self._window)[self._sent_characters :]
        if not text.endswith(INCOMPLETE):
            del self._window[: self._sent_tokens]
            self._sent_tokens = len(self._window)
            self._sent_characters = len(self._decode(self._window))
            return text
        if len(self._window) < self.MAX_WINDOW:
            return ""
        # No token has ended with a character for a long time. Hold back only the last one.
        del self._window[: -self.MAX_CHARACTER]
        self._sent_tokens = 0
        self._sent_characters = len(self._decode(self._window)) - 1
        return text[:-1]

    def finish(self) -> str:
        """What was held back, less a character that was never completed."""
        return self._decode(self._window)[self._sent_characters :].rstrip(INCOMPLETE)
