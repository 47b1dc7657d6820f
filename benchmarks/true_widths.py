"""Random models with published checkpoints' widths, vocabularies and precisions, but only a few of their layers."""

import json
import string
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

from engine.doctor.random_models import (
    chat_template,
    random_text_network,
    random_vision_network,
    write_character_tokenizer,
    write_network,
)

SPECIAL = [
    *("<s>", "</s>", "<|end|>", "<unk>", "<pad>"),
    *("<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"),
    *("<|begin_of_image|>", "<|end_of_image|>", "<|image|>", "<|video|>"),
    *("<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"),
]
TOKEN = {token: index for index, token in enumerate([*SPECIAL, *string.printable])}


@dataclass(frozen=True)
class Checkpoint:
    """`image` is how its template writes one, and `processor` holds the processor's files."""

    config: dict[str, Any]
    dtype: str = "bfloat16"
    bits: int | None = None
    image: str = ""
    processor: dict[str, Any] = field(default_factory=dict)

    @property
    def precision(self) -> str:
        return f"{self.bits}-bit, {self.dtype}" if self.bits else self.dtype


def _text(hidden: int, intermediate: int, heads: int, kv_heads: int, vocabulary: int, **more: Any) -> dict[str, Any]:
    sizes = {"hidden_size": hidden, "intermediate_size": intermediate, "vocab_size": vocabulary}
    usual = {"num_hidden_layers": 4, "rms_norm_eps": 1e-6, "max_position_embeddings": 32768, "rope_theta": 1e6}
    usual |= {"tie_word_embeddings": True}
    return sizes | usual | {"num_attention_heads": heads, "num_key_value_heads": kv_heads} | more


_SMOLLM2 = _text(576, 1536, 9, 3, 49152, model_type="llama")
_QWEN3_5 = _text(1024, 3584, 8, 2, 248320, model_type="qwen3_5", head_dim=256, full_attention_interval=4) | {
    **dict.fromkeys(("linear_num_value_heads", "linear_num_key_heads"), 16),
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 128),
    "linear_conv_kernel_dim": 4,
    "rope_parameters": {
        "type": "default",
        "mrope_section": [11, 11, 10],
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
    },
}
_QWEN_IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
_QWEN_TOKENS = {f"{name}_token_id": TOKEN[f"<|{name}_pad|>"] for name in ("image", "video")} | {
    f"{name}_token_id": TOKEN[f"<|{name}|>"] for name in ("vision_start", "vision_end")
}


def _tower(hidden: int, intermediate: int, heads: int, out: int, **more: Any) -> dict[str, Any]:
    return {
        "depth": 2,
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_heads": heads,
        "out_hidden_size": out,
    } | more


def _patches(size: int) -> dict[str, Any]:
    sizes = {"patch_size": size, "merge_size": 2, "temporal_patch_size": 2}
    return {"preprocessor_config.json": sizes | {"min_pixels": 56 * 56, "max_pixels": 1024 * 1024}}


CHECKPOINTS = {
    "SmolLM2-135M": Checkpoint(_SMOLLM2),
    "Qwen2.5-1.5B": Checkpoint(_text(1536, 8960, 12, 2, 151936, model_type="qwen2"), "float16", 8),
    "Qwen3.5-0.8B as text": Checkpoint(_QWEN3_5),
    "Llama-3.2-1B": Checkpoint(_text(2048, 8192, 32, 8, 128256, model_type="llama", head_dim=64)),
    "Qwen3-0.6B": Checkpoint(_text(1024, 3072, 16, 8, 151936, model_type="qwen3", head_dim=128)),
    "Gemma-3-1B": Checkpoint(
        _text(1152, 6912, 4, 1, 262144, model_type="gemma3_text", head_dim=256, sliding_window_pattern=4)
    ),
    "SmolVLM-256M": Checkpoint(
        {
            "model_type": "idefics3",
            "image_token_id": TOKEN["<image>"],
            "scale_factor": 4,
            "text_config": _SMOLLM2 | {"vocab_size": 49280, "tie_word_embeddings": False},
            "vision_config": {"model_type": "idefics3", "hidden_size": 768, "intermediate_size": 3072, "patch_size": 16}
            | {"num_hidden_layers": 2, "num_attention_heads": 12, "image_size": 512},
        },
        image="<image>",
        processor={
            "processor_config.json": {"image_seq_len": 64},
            "preprocessor_config.json": {"image_processor_type": "Idefics3ImageProcessor"}
            | {name: {"longest_edge": 512} for name in ("max_image_size", "size")},
        },
    ),
    "Qwen3.5-0.8B": Checkpoint(
        {
            "model_type": "qwen3_5",
            **_QWEN_TOKENS,
            "text_config": _QWEN3_5 | {"model_type": "qwen3_5_text"},
            "vision_config": _tower(
                768, 3072, 12, 1024, model_type="qwen3_5", patch_size=16, num_position_embeddings=2304
            ),
        },
        image=_QWEN_IMAGE,
        processor=_patches(16),
    ),
    "GLM-OCR": Checkpoint(
        {
            "model_type": "glm_ocr",
            **{f"{name}_token_id": TOKEN[f"<|{name}|>"] for name in ("image", "video")},
            "image_start_token_id": TOKEN["<|begin_of_image|>"],
            "image_end_token_id": TOKEN["<|end_of_image|>"],
            "text_config": _text(1536, 4608, 16, 8, 59392, head_dim=128, tie_word_embeddings=False),
            "vision_config": _tower(1024, 4096, 16, 1536),
        },
        bits=4,
        image="<|begin_of_image|><|image|><|end_of_image|>",
        processor=_patches(14),
    ),
    "DeepSeek-OCR": Checkpoint(
        {
            "model_type": "deepseekocr",
            "image_token_index": TOKEN["<image>"],
            "language_config": _text(1280, 6848, 10, 10, 129280, num_hidden_layers=2, tie_word_embeddings=False)
            | {"moe_intermediate_size": 896, "n_routed_experts": 64, "n_shared_experts": 2}
            | {"num_experts_per_tok": 6, "first_k_dense_replace": 1},
            "vision_config": {"model_type": "vision", "layers": 2},
            "projector_config": {"input_dim": 2048, "n_embed": 1280},
        },
        bits=8,
        processor={
            "processor_config.json": {"candidate_resolutions": [[1024, 1024]], "patch_size": 16, "downsample_ratio": 4}
            | {"pad_token": "<pad>"}
        },
    ),
    "Qwen2.5-VL-7B": Checkpoint(
        {
            **_QWEN_TOKENS,
            **_text(
                3584, 18944, 28, 4, 152064, model_type="qwen2_5_vl", num_hidden_layers=2, tie_word_embeddings=False
            ),
            "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]},
            "vision_config": _tower(1280, 3420, 16, 3584, window_size=112, fullatt_block_indexes=[1]),
        },
        "float16",
        4,
        image=_QWEN_IMAGE,
        processor=_patches(14),
    ),
}


@contextmanager
def shallow_sam() -> Iterator[None]:
    """mlx-vlm gives this half of DeepSeek-OCR's tower twelve layers, whatever the config says."""
    from mlx_vlm.models.deepseekocr import config, deepseekocr

    shallow = partial(replace, config.SAMViTConfig(), layers=2, global_attn_indexes=(1,))
    with patch.object(deepseekocr, "SAMViTConfig", shallow):
        yield


def write_checkpoint(checkpoint: Checkpoint, folder: Path) -> Path:
    """As in the published ones, a vision tower is not quantised. Most of the vocabulary is numbered filler."""
    folder.mkdir(parents=True)
    config: dict[str, Any] = checkpoint.config | {"eos_token_id": TOKEN["</s>"], "dtype": checkpoint.dtype}
    config |= {"quantization": {"group_size": 64, "bits": checkpoint.bits}} if checkpoint.bits else {}
    size = (config.get("text_config") or config.get("language_config") or config)["vocab_size"]
    vocabulary = TOKEN | {f" {index}": index for index in range(len(TOKEN), size)}
    template = {} if config["model_type"] == "deepseekocr" else {"chat_template": chat_template(checkpoint.image)}
    write_character_tokenizer(folder, vocabulary, SPECIAL, {"pad_token": "<pad>"} | template)
    for name, content in checkpoint.processor.items():
        (folder / name).write_text(json.dumps(content))
    network = (random_vision_network if checkpoint.processor else random_text_network)(config)
    write_network(folder, network, config, lambda name: not checkpoint.processor or name.startswith("language_model"))
    return folder
