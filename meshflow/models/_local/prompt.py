"""A conversation as a local model's tokens, in the pieces that one forward pass reads."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import Any

from meshflow._data.errors import ModelError
from meshflow._data.files import File, mention
from meshflow._data.messages import Message
from meshflow.models._local.loading import Loaded
from meshflow.models._wire.files import ONLY_TEXT, files_in, refuse_files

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
