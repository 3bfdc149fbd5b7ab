"""Loads a local model, and with it what turns images into a vision model's tokens and tensors."""

from __future__ import annotations

import importlib
import inspect
import io
import os
import re
import threading
from concurrent.futures import Future
from typing import Any

import anyio
import attrs

from meshflow._data.errors import ModelError, describe
from meshflow._data.files import File, mention
from meshflow._util.extras import missing_extra

POLL_SECONDS = 0.02

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)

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


@attrs.frozen(eq=False, repr=False)
class Loaded:
    """A model in memory, and what every reply needs to know about it."""

    name: str
    network: Any
    tokenizer: Any
    vision: Vision | None
    context: int | None
    """How many tokens the prompt and the reply may have together, if the model says."""
    cache_name: str
    """What this release of transformers calls the attention cache."""
    longest_token: int
    stop_ids: frozenset[int]
    special_tokens: dict[int, str]


_loads: dict[str, Future[Loaded]] = {}
_loads_lock = threading.Lock()
_one_at_a_time = threading.Lock()  # transformers patches torch globally while it loads


async def load(name: str) -> Loaded:
    """Wait for the model. A cancel ends the wait; the load goes on, for whoever asks next."""
    source = _locate(name)
    with _loads_lock:
        future = _loads.get(source)
        if future is None or (future.done() and future.exception() is not None):
            future = _loads[source] = Future()
            # Not one of anyio's workers: it belongs to no loop, and must not delay an exit.
            threading.Thread(
                target=_fulfil, args=(future, source), name="meshflow loader", daemon=True
            ).start()
    # By polling, the thread never has to call into a loop that may have ended meanwhile.
    while not future.done():  # noqa: ASYNC110
        await anyio.sleep(POLL_SECONDS)
    if (error := future.exception()) is not None:
        # Each waiter gets an exception of its own, because a run tells failures apart by identity.
        raise ModelError(f"cannot load the local model {name}: {describe(error)}") from error
    return future.result()


def is_loading() -> bool:
    """Whether a load is under way, and so may be drawing progress bars on stderr."""
    with _loads_lock:
        return not all(future.done() for future in _loads.values())


def _locate(name: str) -> str:
    """An absolute path for a folder, else a name on the hub."""
    if os.path.isdir(path := os.path.expanduser(name)):
        return os.path.realpath(path)
    if _HUB_NAME.fullmatch(hub_name := name.rstrip("/")):
        return hub_name
    raise ModelError(f"cannot load the local model {name}: there is no such folder")


def _fulfil(future: Future[Loaded], source: str) -> None:
    try:
        with _one_at_a_time:
            future.set_result(_fetch(source))
    except BaseException as error:
        future.set_exception(error)


def _fetch(source: str) -> Loaded:
    _require("torch", "transformers")
    from huggingface_hub import constants

    constants.HF_HUB_DISABLE_TELEMETRY = True  # its environment variable is read only at import
    try:
        return _read(source, offline=True)
    except Exception:
        if os.path.isabs(source):
            raise
    return _read(source, offline=False)


def _require(*modules: str) -> None:
    try:
        for module in modules:
            importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModelError(missing_extra(error.name, "local")) from error


def _read(source: str, *, offline: bool) -> Loaded:
    import transformers

    if os.path.isabs(source) and not os.path.isfile(os.path.join(source, "config.json")):
        raise ModelError("the folder has no config.json")
    options = {"local_files_only": offline, "trust_remote_code": False}
    # The small files come first, so that an unsuitable model is refused before its weights.
    config = transformers.AutoConfig.from_pretrained(source, **options)
    if needs_vision(config):
        _require("PIL")
        processor = transformers.AutoProcessor.from_pretrained(source, **options)
        tokenizer, template = processor.tokenizer, processor.chat_template
        vision, kind = Vision(processor), transformers.AutoModelForImageTextToText
    else:
        tokenizer = transformers.AutoTokenizer.from_pretrained(source, **options)
        vision, kind, template = None, transformers.AutoModelForCausalLM, tokenizer.chat_template
    if not template:
        raise ModelError("it has no chat template; choose an instruct or chat model")
    network = kind.from_pretrained(source, use_safetensors=True, **options)
    stop = network.generation_config.eos_token_id
    stop_ids = {tokenizer.eos_token_id, *(stop if isinstance(stop, list) else [stop])}
    parameters = inspect.signature(network.forward).parameters
    added = tokenizer.added_tokens_decoder
    return Loaded(
        name=source,
        network=network,
        tokenizer=tokenizer,
        vision=vision,
        context=getattr(config.get_text_config(), "max_position_embeddings", None),
        cache_name="cache" if "cache" in parameters else "past_key_values",
        longest_token=max(map(len, tokenizer.get_vocab())),
        stop_ids=frozenset(stop_ids - {None}),
        special_tokens={id: token.content for id, token in added.items() if token.special},
    )
