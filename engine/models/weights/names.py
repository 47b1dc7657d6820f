"""What the parts of a network are called, in MLX and in transformers. A text model's names are mostly the same."""

import re
from typing import Any

from mlx import nn

Config = dict[str, Any]
LANGUAGE = "language_model"
_SMOLVLM = {r"language_model\.(?!lm_head)": "model.text_model.", r"(?=vision_model|connector)": "model."}
_QWEN_VL = {r"(vision_tower|visual)\.": "model.visual."}
# By model type: what a name begins with in MLX, and in transformers.
_OWN_PREFIXES = {
    **dict.fromkeys(("idefics3", "smolvlm"), _SMOLVLM),
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "glm_ocr", "glm4v"), _QWEN_VL),
    "gpt2": {r"model\.": "transformer."},
}
_USUAL_PREFIXES = {
    r"language_model\.lm_head": "lm_head",
    r"language_model\.model\.": "model.language_model.",
    r"(?=vision_tower|multi_modal_projector)": "model.",
}
# `AutoModelForCausalLM` loads the language model of these alone, with no prefix.
_TEXT_ALONE = ("qwen3_5", "qwen3_5_moe")


def language_side(network: nn.Module) -> nn.Module:
    """The module that holds the language model's body and its output head."""
    inner = network.get(LANGUAGE)
    return inner if isinstance(inner, nn.Module) else network


def vision_side(network: nn.Module) -> list[nn.Module]:
    others = [module for name, module in network.items() if isinstance(module, nn.Module) and name != LANGUAGE]
    return others if LANGUAGE in network else []


def is_language(name: str) -> bool:
    return name.partition(".")[0] == LANGUAGE


def language_config(config: Config) -> Config:
    """A vision model's config keeps its language model's entries one level down."""
    return config | (config.get("text_config") or config.get("language_config") or {})


def context_length(config: Config) -> int | None:
    return language_config(config).get("max_position_embeddings") or language_config(config).get("n_positions")


def transformers_name(name: str, model_type: str, is_text: bool = False) -> str:
    if is_text and model_type in _TEXT_ALONE:
        return name.removeprefix("language_model.")
    for prefix, theirs in (_OWN_PREFIXES.get(model_type, {}) | _USUAL_PREFIXES).items():
        if match := re.match(prefix, name):
            return theirs + name[match.end() :]
    return name


def stored_names(name: str, model_type: str) -> list[str]:
    """Likeliest first. Checkpoints and adapters from earlier versions of transformers nest their parts otherwise."""
    current = transformers_name(name, model_type)
    flat = current.replace("model.language_model.", "model.").replace("model.visual.", "visual.")
    return list(dict.fromkeys([current, name, flat, current.removeprefix("transformer.")]))
