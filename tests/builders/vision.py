"""Tiny random vision-language models, made from mlx-vlm's own classes, and image data for them."""

import json
import string
from dataclasses import replace
from functools import partial

import tomli_w
from PIL import Image, ImageDraw

from engine.settings.keys import with_changes
from tests.builders.text import VOWELS, stored_as, write_rows

SPECIAL = [
    *("<s>", "</s>", "<|end|>", "<unk>", "<pad>"),
    *("<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"),
    *("<|begin_of_image|>", "<|end_of_image|>", "<|image|>", "<|video|>"),
    *("<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", "<start_of_image>"),
]
TOKEN = {token: index for index, token in enumerate([*SPECIAL, *string.ascii_lowercase, *"0123456789 .:+=\n"])}
TEXT = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "rms_norm_eps": 1e-5,
    "vocab_size": 72,  # Beyond the tokenizer's, as real vocabularies are.
    "max_position_embeddings": 512,
    "tie_word_embeddings": False,
}
TOWER = {"depth": 2, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
SIGLIP = {
    "model_type": "siglip_vision_model",
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 64,
    "patch_size": 16,
}
QWEN_TOKENS = {
    "image_token_id": TOKEN["<|image_pad|>"],
    "video_token_id": TOKEN["<|video_pad|>"],
    "vision_start_token_id": TOKEN["<|vision_start|>"],
    "vision_end_token_id": TOKEN["<|vision_end|>"],
}
QWEN_IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
PATCHES = {"merge_size": 2, "temporal_patch_size": 2, "min_pixels": 56 * 56, "max_pixels": 512 * 512}

# Each is a config, how its template writes an image, and its processor's files.
VISION_ARCHITECTURES = {
    "qwen3_5": (
        {
            **QWEN_TOKENS,
            "text_config": {
                **TEXT,
                "model_type": "qwen3_5_text",
                "head_dim": 32,
                "full_attention_interval": 2,
                "linear_num_value_heads": 2,
                "linear_num_key_heads": 1,
                "linear_key_head_dim": 32,
                "linear_value_head_dim": 32,
                "linear_conv_kernel_dim": 4,
                "rope_parameters": {
                    "type": "default",
                    "mrope_section": [3, 3, 2],
                    "rope_theta": 100,
                    "partial_rotary_factor": 0.5,
                },
            },
            "vision_config": {**TOWER, "model_type": "qwen3_5", "patch_size": 16, "num_position_embeddings": 64},
        },
        QWEN_IMAGE,
        {"preprocessor_config.json": {**PATCHES, "patch_size": 16}},
    ),
    "qwen2_5_vl": (
        {
            **QWEN_TOKENS,
            **TEXT,
            "rope_theta": 100.0,
            "rope_scaling": {"type": "mrope", "mrope_section": [4, 6, 6]},
            "vision_config": {**TOWER, "window_size": 56, "fullatt_block_indexes": [1]},
        },
        QWEN_IMAGE,
        {"preprocessor_config.json": {**PATCHES, "patch_size": 14}},
    ),
    "glm_ocr": (
        {
            "image_token_id": TOKEN["<|image|>"],
            "video_token_id": TOKEN["<|video|>"],
            "image_start_token_id": TOKEN["<|begin_of_image|>"],
            "image_end_token_id": TOKEN["<|end_of_image|>"],
            "text_config": {
                **TEXT,
                "head_dim": 32,
                "rope_parameters": {"mrope_section": [4, 6, 6], "rope_theta": 100, "rope_type": "default"},
            },
            "vision_config": TOWER,
        },
        "<|begin_of_image|><|image|><|end_of_image|>",
        {"preprocessor_config.json": {**PATCHES, "patch_size": 14}},
    ),
    "deepseekocr": (
        {
            # The published checkpoints name code of their own, which must not be needed.
            "auto_map": {"AutoConfig": "modeling_deepseekocr.DeepseekOCRConfig"},
            "image_token_index": TOKEN["<image>"],
            "language_config": {
                **TEXT,
                "moe_intermediate_size": 32,
                "n_routed_experts": 4,
                "n_shared_experts": 1,
                "num_experts_per_tok": 2,
                "first_k_dense_replace": 1,
            },
            "vision_config": {"model_type": "vision", "layers": 1, "intermediate_size": 32, "image_size": 28},
            "projector_config": {"input_dim": 2048, "n_embed": 64},
        },
        None,
        {
            "processor_config.json": {
                "candidate_resolutions": [[128, 128]],
                "patch_size": 16,
                "downsample_ratio": 4,
                "base_size": 128,
                "image_size": 128,
                "pad_token": "<pad>",
            }
        },
    ),
    "gemma3": (
        {
            "image_token_index": TOKEN["<image>"],
            "pad_token_id": TOKEN["<pad>"],
            "text_config": {
                **TEXT,
                "model_type": "gemma3_text",
                "head_dim": 32,
                "sliding_window": 8,
                "sliding_window_pattern": 2,
                "mm_tokens_per_image": 4,
            },
            "vision_config": SIGLIP,
        },
        "<start_of_image>",
        {
            "processor_config.json": {"image_seq_length": 4},
            "preprocessor_config.json": {
                "image_processor_type": "Gemma3ImageProcessor",
                "size": {"height": 64, "width": 64},
            },
        },
    ),
    "idefics3": (
        {
            "image_token_id": TOKEN["<image>"],
            "scale_factor": 2,
            "text_config": {**TEXT, "model_type": "llama", "rope_theta": 100.0},
            "vision_config": {**SIGLIP, "model_type": "idefics3"},
        },
        "<image>",
        {
            "processor_config.json": {"image_seq_len": 4},
            "preprocessor_config.json": {
                "image_processor_type": "Idefics3ImageProcessor",
                "max_image_size": {"longest_edge": 64},
                "size": {"longest_edge": 128},
            },
        },
    ),
}


def shrink_deepseeks_sam(monkeypatch):
    """mlx-vlm fixes this half of DeepSeek-OCR's tower at 96 million weights, whatever the config says."""
    from mlx_vlm.models.deepseekocr import config, deepseekocr

    small = {"image_size": 128, "width": 32, "layers": 2, "heads": 2, "window_size": 4, "global_attn_indexes": (1,)}
    monkeypatch.setattr(deepseekocr, "SAMViTConfig", partial(replace, config.SAMViTConfig(), **small))


def write_vision_model(folder, architecture="idefics3", quantised=False, dtype=None):
    from engine.doctor.random_models import (
        chat_template,
        random_vision_network,
        write_character_tokenizer,
        write_network,
    )

    folder.mkdir(exist_ok=True)
    config, image, files = VISION_ARCHITECTURES[architecture]
    config = {"model_type": architecture, "eos_token_id": TOKEN["</s>"], **config, **stored_as(quantised, dtype)}
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    own = {"pad_token": "<pad>"} | ({"chat_template": chat_template(image)} if image else {})
    if image == "<start_of_image>":
        own["extra_special_tokens"] = {"boi_token": image, "eoi_token": "<|vision_end|>", "image_token": "<image>"}
    write_character_tokenizer(folder, TOKEN, SPECIAL, own)
    write_network(folder, random_vision_network(config), config)
    return folder


def writing(text, size=(96, 64)):
    image = Image.new("RGB", size, "white")
    ImageDraw.Draw(image).text((4, 4), text, fill="black", font_size=size[1] // 2)
    return image


def write_image_folder(folder, rows=8):
    """Images of three sizes, so that prompts differ in length and in positions."""
    folder.mkdir(parents=True)
    for n in range(rows):
        writing(f"{n:03}", (64 + 32 * (n % 3), 64)).save(folder / f"{n}.png")
    listed = [{"file_name": f"{n}.png", "text": f"{n:03}", "bucket": "xy"[n % 2]} for n in range(rows)]
    write_rows(folder / "metadata.jsonl", listed)
    return folder


def write_vision_project(folder, model, changes=None):
    write_image_folder(folder / "images")
    (folder / "rewards.py").write_text(VOWELS)
    document = {
        "model": {"name": str(model)},
        "lora": {"rank": 4},
        "data": {"source": "images", "holdout": 2, "instruction": "read."},
        "method": {"name": "grpo", "num_generations": 3, "max_completion_length": 5},
        "train": {"steps": 2, "batch_size": 2, "learning_rate": 1e-2, "checkpoint_every": 1, "eval_every": 2},
        "rewards": [{"name": "cer"}, {"name": "length", "min_length": 9}, {"name": "vowels", "file": "rewards.py"}],
    }
    (folder / "run.toml").write_text(tomli_w.dumps(with_changes(document, changes or {})))
    return folder / "run.toml"
