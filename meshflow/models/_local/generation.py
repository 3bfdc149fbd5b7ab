"""Turns a conversation into a local model's tokens, and makes its reply in short blocking steps."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from meshflow._data.errors import ModelError
from meshflow._data.files import File, mention
from meshflow._data.messages import Message
from meshflow.models._local.loading import Loaded
from meshflow.models._wire.files import ONLY_TEXT, files_in, refuse_files

TOP_K = 40

# Small models fall into loops unless the tokens that they have just written are made less likely.
REPEAT_PENALTY = 1.15
REPEAT_WINDOW = 128

INCOMPLETE = "\N{REPLACEMENT CHARACTER}"

# A step cannot be interrupted, so a long prompt is read in pieces that cost a few tokens' time.
PROMPT_PIECE = 64


class Prompt:
    """Call `add_image` while there are `images_left`. Then `pieces` and `size` are complete."""

    def __init__(self, model: Loaded, messages: Sequence[Message]) -> None:
        self.pieces: deque[tuple[list[int], dict[str, Any]]] = deque()
        """Tokens, and the tensors of the image that they stand for, if they do."""
        self.size = 0
        self.images_left: deque[tuple[File, str]] = deque()
        """Each with the text that follows it."""
        self._model = model
        characters = sum(len(message.content) for message in messages)
        if model.context is not None and characters > model.context * model.longest_token:
            raise self._too_long(f"{characters:,} characters")
        images, tokenizer = files_in(messages), model.tokenizer
        if model.vision is not None:
            chat = [(m.role, self._as_text(m.content), len(m.files)) for m in messages]
            text, *later = model.vision.render(chat)
            self.images_left.extend(zip(images, later, strict=True))
            # Some templates of vision models leave the first token to the tokenizer.
            needs_start = not text.startswith(tokenizer.bos_token or "")
        elif images:
            error = ModelError(
                f"the local model {model.name} cannot be sent {mention(images[0])}: it runs as "
                "a text model; use a vision model, such as HuggingFaceTB/SmolVLM-256M-Instruct"
            )
            raise refuse_files(error, images[:1], ONLY_TEXT)
        else:
            plain = [{"role": m.role, "content": self._as_text(m.content)} for m in messages]
            text = tokenizer.apply_chat_template(plain, add_generation_prompt=True, tokenize=False)
            needs_start = False
        self._add_text(text, needs_start=needs_start)

    def add_image(self) -> None:
        assert self._model.vision is not None
        file, text = self.images_left.popleft()
        tokens, tensors = self._model.vision.encode(file)
        self.pieces.append((tokens, tensors))
        self.size += len(tokens)
        self._add_text(text)

    def _add_text(self, text: str, *, needs_start: bool = False) -> None:
        tokens = self._model.tokenizer.encode(text, add_special_tokens=needs_start, verbose=False)
        self.size += len(tokens)
        if self._model.context is not None and self.size >= self._model.context:
            raise self._too_long(f"{'over ' * bool(self.images_left)}{self.size:,} tokens")
        for start in range(0, len(tokens), PROMPT_PIECE):
            self.pieces.append((tokens[start : start + PROMPT_PIECE], {}))

    def _as_text(self, content: str) -> str:
        """Break up whatever spells a special token, so that it cannot end a turn or begin one."""
        placeholders = [self._model.vision.placeholder] if self._model.vision else []
        for token in (*self._model.special_tokens.values(), *placeholders):
            content = content.replace(token, f"{token[:1]}\N{ZERO WIDTH SPACE}{token[1:]}")
        return content.encode(errors="replace").decode()  # tokenizers refuse lone surrogates

    def _too_long(self, size: str) -> ModelError:
        return ModelError(
            f"the prompt is too long for the local model {self._model.name}: it has {size}, "
            f"and must fit in {self._model.context:,} tokens together with the reply",
            code="context_length",
        )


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

    def close(self) -> None:
        """Free its tensors. If a worker thread is doing that as Python exits, torch aborts."""
        vars(self).pop("_prompt", None)
        self._cache = None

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
