"""Getting a local model into memory: once in a process, and never on an event loop."""

from __future__ import annotations

import importlib
import inspect
import os
import re
import threading
from concurrent.futures import Future
from typing import Any

import anyio
import attrs

from meshflow._data.errors import ModelError, describe
from meshflow._util.extras import missing_extra
from meshflow.models._local.vision import Vision, needs_vision

POLL_SECONDS = 0.02

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)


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
