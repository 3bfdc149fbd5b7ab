"""Turning images into the tokens and tensors that a local vision model reads."""

from __future__ import annotations

import io
from typing import Any

from meshflow._data.errors import ModelError, describe
from meshflow._data.files import File, mention

_FORMATS = ("PNG", "JPEG", "GIF", "WEBP")
_OF_TEXT = frozenset({"input_ids", "attention_mask"})
_OF_IMAGES = frozenset({"pixel_values", "pixel_attention_mask", "image_sizes"})


def needs_vision(config: Any) -> bool:
    """Whether to load a model with its vision. Not if transformers can load it for text alone."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

    kind = type(config)
    return kind in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and kind not in MODEL_FOR_CAUSAL_LM_MAPPING


class Vision:
    """A model's processor, used for one image at a time so that no step is long."""

    def __init__(self, processor: Any) -> None:
        # Any other input says where tokens are or what they may attend to, across the whole prompt.
        # Read in pieces without it, the prompt would give a wrong reply and no error.
        if others := set(processor.model_input_names) - _OF_TEXT - _OF_IMAGES:
            raise ModelError(
                f"vision models that need {', '.join(sorted(others))} are not supported; "
                "use a model behind a server"
            )
        # Each tile costs as much as a whole image, and a large image would be cut into seventeen.
        if hasattr(processor.image_processor, "do_image_splitting"):
            processor.image_processor.do_image_splitting = False
        self.placeholder = str(processor.image_token)
        """What the chat template writes for an image."""
        self._processor = processor

    def render(self, chat: list[tuple[str, str, int]]) -> list[str]:
        """The texts around the images, for messages of a role, a text and a number of images."""
        messages = [
            {"role": role, "content": [*[{"type": "image"}] * n, {"type": "text", "text": text}]}
            for role, text, n in chat
        ]
        prompt: str = self._processor.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=False
        )
        if prompt.count(self.placeholder) != sum(n for _, _, n in chat):
            raise ModelError("the local model's chat template does not place every image")
        return prompt.split(self.placeholder)

    def encode(self, file: File) -> tuple[list[int], dict[str, Any]]:
        """The image's tokens, and the tensors for the forward pass that reads them."""
        from PIL import Image, ImageOps

        try:
            with Image.open(io.BytesIO(file.data), formats=_FORMATS) as opened:
                image = ImageOps.exif_transpose(opened)
            if image.mode.startswith("I"):  # 16 bits of grey, which a conversion would clip
                image = image.point(lambda level: level / 257).convert("L")
        except Exception as error:
            raise ModelError(f"{mention(file)} is no readable image: {describe(error)}") from error
        inputs = self._processor(
            text=[self.placeholder], images=[[image]], add_special_tokens=False, return_tensors="pt"
        )
        tensors = {name: value for name, value in inputs.items() if name not in _OF_TEXT}
        return inputs["input_ids"][0].tolist(), tensors
