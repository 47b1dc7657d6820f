"""The models, rows and settings that the doctor trains."""

import json
import string
from pathlib import Path
from typing import Any

from mlx import nn
from PIL import Image

from engine.doctor.random_models import (
    chat_template,
    random_text_network,
    random_vision_network,
    write_character_tokenizer,
    write_network,
)
from engine.settings import Settings
from engine.settings.loading import validate

PRECISIONS = ("float32", "bfloat16", "float16", "4-bit")
ARCHITECTURES = ("attention", "large-scores", "gated-delta", "vision")
# The last is GRPO in an environment.
METHODS = ("grpo", "dpo", "episodes")

_SPECIAL = [
    "<s>",
    "</s>",
    "<|end|>",
    "<unk>",
    "<pad>",
    "<image>",
    "<fake_token_around_image>",
    "<global-img>",
    "<end_of_utterance>",
]
_TOKENS = {token: index for index, token in enumerate([*_SPECIAL, *string.ascii_lowercase, *"0123456789 .:\n"])}
# Heads of 64 and 32 are wide enough for Metal's own attention and gated-delta kernels to be the ones that run.
_TEXT = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 1}
_TEXT_MORE = {"num_key_value_heads": 1, "rms_norm_eps": 1e-5, "vocab_size": 64, "tie_word_embeddings": False}
_LLAMA: dict[str, Any] = {"model_type": "llama", "rope_theta": 100.0, **_TEXT, **_TEXT_MORE}
_CONFIGS: dict[str, dict[str, Any]] = {
    "attention": _LLAMA,
    "large-scores": _LLAMA | {"model_type": "qwen2", "rope_theta": 1e9},
    "gated-delta": _LLAMA
    | {"model_type": "qwen3_5", "full_attention_interval": 2, "linear_num_value_heads": 2, "linear_num_key_heads": 1}
    | {"linear_key_head_dim": 32, "linear_value_head_dim": 32},
    "vision": {
        "model_type": "idefics3",
        "image_token_id": _TOKENS["<image>"],
        "scale_factor": 2,
        "text_config": _LLAMA,
        "vision_config": _TEXT | {"model_type": "idefics3", "num_hidden_layers": 1, "image_size": 64, "patch_size": 16},
    },
}
_PROCESSOR_FILES = {
    "processor_config.json": {"image_seq_len": 4},
    "preprocessor_config.json": {
        "image_processor_type": "Idefics3ImageProcessor",
        "max_image_size": {"longest_edge": 64},
        "size": {"longest_edge": 64},
    },
}
# The second is longer than a chunk of the gated delta rule.
_PAIRS = [("say 1.", "one", "a two"), ("count up from seven to ten and stop.", "7 8 9 10", "none")]
# Sampled prompts begin with it, and so have a common prefix.
_PREAMBLE = "read this part once for both prompts. "
_ENVIRONMENT = """
import random

class Talk:
    def respond(self, message):
        return "go on"[: random.randint(1, 5)]
"""


def write_model(folder: Path, precision: str, architecture: str) -> None:
    """Four-bit checkpoints mostly keep their scales in float16."""
    folder.mkdir(parents=True)
    config = _CONFIGS[architecture] | {"eos_token_id": _TOKENS["</s>"], "dtype": _float_type(precision)}
    config |= {"quantization": {"group_size": 32, "bits": 4}} if precision == "4-bit" else {}
    write_character_tokenizer(
        folder, _TOKENS, _SPECIAL, {"pad_token": "<pad>", "chat_template": chat_template("<image>")}
    )
    for name, content in _PROCESSOR_FILES.items() if architecture == "vision" else ():
        (folder / name).write_text(json.dumps(content))
    network = (random_vision_network if architecture == "vision" else random_text_network)(config)
    if architecture == "large-scores":
        enlarge_scores(network.layers[0].self_attn)
    write_network(folder, network, config)


def enlarge_scores(attention: nn.Module) -> None:
    """Adds 2,048 to each score of a head of 64, through its biases, as Qwen2.5-1.5B's first layer has thousands added.

    It uses the channel that positions turn least, and a number that half precision holds exactly. The softmax is then
    spoilt only if the scores themselves are rounded.
    """
    for layer in (attention.q_proj, attention.k_proj):
        layer.weight[-1], layer.bias[-1] = 0, 128


def picture() -> Image.Image:
    return Image.radial_gradient("L").resize((64, 64)).convert("RGB")


def tiny_settings(model: Path, precision: str, architecture: str, method: str) -> Settings:
    """Its rows are written beside the model. Unclipped, a step's gradient can be read from Adam's first moment."""
    sees, source = architecture == "vision", model.with_name(f"{method}.jsonl")
    picture().save(model.with_name("picture.png"))
    rows = [
        {"prompt": prompt if method == "dpo" else _PREAMBLE + prompt}
        | ({"chosen": chosen, "rejected": rejected} if method == "dpo" else {"answer": string.ascii_lowercase})
        | ({"image": "picture.png"} if sees else {})
        for prompt, chosen, rejected in _PAIRS
    ]
    source.write_text("".join(json.dumps(row) + "\n" for row in rows))
    sampling = {"num_generations": 4, "max_completion_length": 8, "beta": 0.0, "name": "grpo"}
    # Rows then end at different times.
    sampling["stop"] = list("aeiou")
    if method == "episodes":
        sampling |= {"max_completion_length": 100, "stop": list("aeiou012345")}
    model.with_name("talk.py").write_text(_ENVIRONMENT)
    environment = {"file": str(model.with_name("talk.py")), "name": "Talk", "max_turns": 3}
    # So that the longer group is divided, and the two pairs share a pass.
    pass_size = {"micro_batch_tokens": 96 if method == "grpo" else 128}
    # An adapter on large keys would be lost in their own rounding.
    targets = ["q_proj", "v_proj", "o_proj", "down_proj"] if architecture == "large-scores" else None
    return validate(
        {
            "model": {"name": str(model), "dtype": _float_type(precision)},
            "lora": {"rank": 4, "vision": sees, "target_modules": targets},
            "data": {"source": str(source), "holdout": 0},
            "method": {"name": method} | (sampling if method != "dpo" else {}),
            "train": {"batch_size": len(rows), "learning_rate": 1e-3, "max_grad_norm": 0.0} | pass_size,
            "rewards": [{"name": "cer"}] if method != "dpo" else [],
            "environment": environment if method == "episodes" else None,
        }
    )


def _float_type(precision: str) -> str:
    return "float16" if precision == "4-bit" else precision
