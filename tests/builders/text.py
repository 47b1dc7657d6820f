"""Tiny models, settings and sessions for tests."""

import json
import string
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import tomli_w

from engine.core.control import Control
from engine.core.records import Group, Rollout
from engine.methods.catalogue import METHODS
from engine.settings.keys import with_changes
from engine.settings.loading import load_settings, validate
from engine.trainer import build_trainer
from sessions.store.session import Session
from sessions.store.writer import create_session

CHECKOUT = Path(__file__).parents[2]
FIXTURES = CHECKOUT / "tests" / "fixtures"
SPECIAL = ["<unk>", "<s>", "</s>", "<|end|>"]
VOCABULARY = {token: index for index, token in enumerate([*SPECIAL, *string.ascii_lowercase, *"0123456789 .:<>?+=\n"])}
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}a:{% if opens %}<think>\n{% endif %}{% endif %}"
)
SMALL = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "rms_norm_eps": 1e-5,
    "vocab_size": len(VOCABULARY),
    "max_position_embeddings": 512,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
    "eos_token_id": 2,
}
ARCHITECTURES = {
    "llama": {},
    "qwen2": {},
    "qwen3": {},
    "gemma3_text": {"sliding_window": 4, "sliding_window_pattern": 2, "query_pre_attn_scalar": 32},
    "qwen3_moe": {
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [],
        "moe_intermediate_size": 32,
        "norm_topk_prob": True,
    },
    "qwen3_5": {
        "full_attention_interval": 2,
        "linear_num_value_heads": 2,
        "linear_num_key_heads": 1,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 32,
    },
    "mamba": {
        "state_size": 4,
        "conv_kernel": 3,
        "use_bias": False,
        "use_conv_bias": True,
        "time_step_rank": 4,
    },
    "gpt2": {
        "n_ctx": 512,
        "n_embd": 64,
        "n_head": 2,
        "n_layer": 2,
        "n_positions": 512,
        "layer_norm_epsilon": 1e-5,
        "num_key_value_heads": 2,
    },
}
GROUP_METHODS = {name: method for name, method in METHODS.items() if method.family == "group"}
PRECISIONS = ["float32", "bfloat16", "float16", "4-bit"]
VOWELS = """
def vowels(response, ground_truth):
    return sum(map(response.count, "aeiou")) + len(response) / 10
"""


def write_model(folder, architecture="llama", quantised=False, dtype=None):
    from engine.doctor.random_models import random_text_network, write_character_tokenizer, write_network

    folder.mkdir(exist_ok=True)
    config = {"model_type": architecture, **SMALL, **ARCHITECTURES[architecture], **stored_as(quantised, dtype)}
    network = random_text_network(config)
    if architecture == "gpt2":  # Its checkpoints have no prefix, and store these matrices transposed.
        network = network.model
        for name, module in network.named_modules():
            if ".c_" in name:
                module.weight = module.weight.T
    write_network(folder, network, config)
    write_character_tokenizer(folder, VOCABULARY, SPECIAL, {"chat_template": TEMPLATE, "pad_token": "</s>"}, True)
    return folder


def stored_as(quantised, dtype):
    return ({"quantization": {"group_size": 32, "bits": 4}} if quantised else {}) | ({"dtype": dtype} if dtype else {})


def write_model_in(precision, folder, architecture="llama", write=write_model):
    """With the settings that run it in that precision, as a Mac would."""
    dtype = "float16" if precision == "4-bit" else precision
    return {"model.name": str(write(folder, architecture, precision == "4-bit", dtype=dtype)), "model.dtype": dtype}


def with_template(folder, template, tokens=()):
    from tokenizers import Tokenizer

    tokenizer, path = Tokenizer.from_file(str(folder / "tokenizer.json")), folder / "tokenizer_config.json"
    tokenizer.add_tokens(list(tokens))
    tokenizer.save(str(folder / "tokenizer.json"))
    path.write_text(json.dumps(json.loads(path.read_text()) | {"chat_template": template}))
    return folder


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_project(folder, model, changes=None, reward_code=VOWELS):
    """A user's folder: data in two buckets, a reward file, and the TOML, whose path is returned."""
    folder.mkdir(exist_ok=True)
    rows = [{"prompt": f"say {'ab' * (n % 4)}{n}?", "answer": f"{n:03}", "bucket": "xy"[n % 2]} for n in range(14)]
    write_rows(folder / "rows.jsonl", rows)
    (folder / "rewards.py").write_text(reward_code)
    document = {
        "model": {"name": str(model)},
        "lora": {"rank": 4},
        "data": {"source": "rows.jsonl", "holdout": 4},
        "method": {"name": "grpo", "num_generations": 4, "max_completion_length": 6},
        "train": {"steps": 4, "batch_size": 2, "learning_rate": 1e-3, "checkpoint_every": 2, "eval_every": 2},
        "curriculum": {"success_range": [0.0, 3.0]},
        "rewards": [{"name": "vowels", "file": "rewards.py"}],
    }
    (folder / "run.toml").write_text(tomli_w.dumps(with_changes(document, changes or {})))
    return folder / "run.toml"


def project_settings(folder, model, changes=None, reward_code=VOWELS):
    return load_settings(write_project(folder, model, changes, reward_code))


def new_session(folder, model, changes=None, reward_code=VOWELS):
    return create_session(project_settings(folder, model, changes, reward_code), folder / "run")


def bare_settings(changes=None):
    document = {
        "model": {"name": "some/model"},
        "data": {"source": "addition"},
        "method": {"name": "grpo"},
        "rewards": [{"name": "exact_match"}],
    }
    return validate(with_changes(document, changes or {}))


def group_of(completions, answer="a", prompt="q", columns=None):
    rollouts = [Rollout(text, [5] * len(text), [-1.0] * len(text), "stop") for text in completions]
    return Group(1, 0, prompt, answer, None, columns or {}, rollouts)


class Recorder(Control):
    def __init__(self):
        self.events = []

    def emit(self, event):
        self.events.append(event)

    def of(self, kind):
        return [event for event in self.events if isinstance(event, kind)]


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)


def trained_logits(run, tokens):
    """Of the policy in a session's last checkpoint."""
    import mlx.core as mx

    session = Session(run)
    with closing(build_trainer(session.engine_settings(session.revision), Control())) as trainer:
        trainer.restore(session.checkpoints.load(session.steps_done))
        return np.array(trainer.policy.network(mx.array(tokens)).astype(mx.float32))
