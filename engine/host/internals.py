"""Every private name of mlx-lm and mlx-vlm that Tiller relies on. An upgrade that moves one fails its test."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from datetime import datetime
from importlib import import_module
from typing import Any

from mlx_lm.tokenizer_utils import TokenizerWrapper, _infer_tool_parser
from mlx_lm.utils import _get_classes

from engine.host.patching import wrapped

# Qwen's and GLM's language models in mlx-vlm keep these from their last call.
POSITION_IDS = "_position_ids"
REMEMBERED_POSITIONS = (POSITION_IDS, "_rope_deltas")
# What a gated-delta layer calls when it may not use its Metal kernel, by the module in which it looks that name up.
GATED_DELTA_RULES = {
    "mlx_lm.models.gated_delta": "gated_delta_ops",
    "mlx_vlm.models.qwen3_5.gated_delta": "gated_delta_chunked",
}
# Where each library has its `KVCache` and `BatchKVCache`, and the `swiglu` that its models import.
CACHE_MODULES = ("mlx_lm.models.cache", "mlx_vlm.models.cache")
SWIGLU_MODULES = ("mlx_lm.models.activations", "mlx_vlm.models.activations")
# The modules whose `datetime.now()` a chat template reads through `strftime_now`.
TEMPLATE_CLOCKS = ("transformers.utils.chat_template_utils", "mlx_vlm.models.chat_template")


class _Clock(datetime):
    """`datetime` itself is built in, so its `now` cannot be wrapped."""


def templates_dated(day: str | None) -> AbstractContextManager[None]:
    """transformers turns a function among a template's options into text, so the clock itself has to be replaced."""
    for module in filter(None, map(sys.modules.get, TEMPLATE_CLOCKS)):
        vars(module)["datetime"] = _Clock
    return wrapped(_Clock, "now", lambda now: datetime.fromisoformat(day) if day else now())


def advance_cache(cache: Any, tokens: int) -> None:
    """Counts tokens that have been added to its keys and values. A batch cache has a count beside its rows' offsets."""
    cache.offset = cache.offset + tokens
    if hasattr(cache, "_idx"):
        cache._idx += tokens


def text_model_classes(config: dict[str, Any]) -> tuple[Any, Any]:
    """mlx-lm's model class for a config, and the class of its arguments."""
    classes: tuple[Any, Any] = _get_classes(config)
    return classes


def template_renderer(tokenizer: TokenizerWrapper) -> Callable[..., Any]:
    """What the wrapper renders a chat with, after it has made its own choice about thinking."""
    if tokenizer._chat_template is not None:
        renderer: Callable[..., Any] = tokenizer._chat_template
        return renderer
    return lambda turns, **options: tokenizer._tokenizer.apply_chat_template(turns, tokenize=False, **options)


def tool_parser(tokenizer: TokenizerWrapper) -> tuple[str, str, Callable[..., Any]] | None:
    """How mlx-lm's parser for the model's family finds a call and reads it. A vision model's wrapper is given none."""
    if tokenizer.has_tool_calling:
        return tokenizer.tool_call_start, tokenizer.tool_call_end, tokenizer.tool_parser
    if (family := _infer_tool_parser(tokenizer)) is None:
        return None
    module = import_module(f"mlx_lm.tool_parsers.{family}")
    return module.tool_call_start, module.tool_call_end, module.parse_tool_call
