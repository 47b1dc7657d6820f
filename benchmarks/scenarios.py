"""A tiny run of every method, and of each way in which a step can be divided. Nothing is downloaded."""

import json
from pathlib import Path
from typing import Any

import tomli_w

from engine.doctor.tiny_runs import picture, write_model
from engine.settings.keys import with_changes

_REWARD = 'def vowels(response, ground_truth):\n    return float(sum(map(response.count, "aeiou")))\n'
_SAMPLING = {"method.num_generations": 3, "method.max_completion_length": 6, "data.source": "prompts.jsonl"}
_SCORED = _SAMPLING | {"rewards.vowels.file": "rewards.py"}
_IMAGES = {"model.name": "./vision", "data.source": "pictured-pairs.jsonl"}
_DIVIDED = {"train.micro_batch_tokens": 16}

# Each is a method's name, and what it changes of the settings that they share.
SCENARIOS: dict[str, tuple[str, dict[str, Any]]] = {
    **{name: (name, _SCORED) for name in ("grpo", "gspo", "dapo", "dr_grpo", "ppo")},
    **{name: (name, {}) for name in ("sft", "dpo", "cpo", "simpo", "orpo", "kto", "reward")},
    "gkd": ("gkd", {"method.teacher_model": "./teacher", "method.max_completion_length": 6}),
    "divided": ("grpo", _SCORED | _DIVIDED | {"method.num_iterations": 2, "curriculum.success_range": [0.0, 3.0]}),
    "divided-ppo": ("ppo", _SCORED | _DIVIDED | {"method.ref_model": "./teacher"}),
    "tracked-kl": ("dapo", _SCORED | {"method.track_kl": True, "method.max_completion_length": 2}),
    "full-weights": ("grpo", _SCORED | {"lora.rank": 0}),
    "reward-model": ("ppo", _SAMPLING | {"method.reward_model": "./reward-run"}),
    "turns": ("sft", {"data.source": "turns.jsonl", "method.loss_scale": "default+react"}),
    "images": ("grpo", _SCORED | _IMAGES | _DIVIDED | {"lora.vision": True}),
    "image-pairs": ("dpo", _IMAGES),
    "image-turns": ("sft", _IMAGES | {"data.source": "pictured-turns.jsonl"}),
    "sweep": ("dpo", {"sweep": {"seed": [0, 1]}}),
}
_AGENT = {"weights": "random", "torso": [8], "lstm_size": 4, "head_size": 4, "eval_episodes": 2, "rollout_length": 4}
_TRAIN = {"steps": 4, "learning_rate": 1e-2, "checkpoint_every": 2, "eval_every": 2}


def write_scenarios(folder: Path) -> None:
    """A TOML file for each, beside the models and rows that they share. `reward-run` is for the caller to export."""
    for name, architecture in {"text": "attention", "teacher": "gated-delta", "vision": "vision"}.items():
        write_model(folder / name, "float32", architecture)
    picture().save(folder / "picture.png")
    (folder / "rewards.py").write_text(_REWARD)
    prompts: list[dict[str, Any]] = [{"prompt": f"say {'ab' * (n % 4)}{n}.", "bucket": "xy"[n % 2]} for n in range(10)]
    pairs = [row | {"chosen": "aei"[: 1 + n % 3], "rejected": "xyzzy"[n % 4 :]} for n, row in enumerate(prompts)]
    turns: list[dict[str, Any]] = [
        {"messages": [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(row.values())]}
        for row in pairs
    ]
    for name, rows in {"prompts": prompts, "pairs": pairs, "turns": turns}.items():
        for file, more in {name: {}, f"pictured-{name}": {"image": "picture.png"}}.items():
            (folder / f"{file}.jsonl").write_text("".join(json.dumps(row | more) + "\n" for row in rows))
    shared = {"model": {"name": "./text"}, "lora": {"rank": 1}, "data": {"source": "pairs.jsonl", "holdout": 2}}
    documents = {
        name: with_changes(shared | {"method": {"name": method}, "train": _TRAIN | {"batch_size": 3}}, changes)
        for name, (method, changes) in SCENARIOS.items()
    }
    documents["disco"] = {"method": {"name": "disco", "num_environments": 2, **_AGENT}, "train": _TRAIN}
    documents["gspo_lab"] = {"method": {"name": "gspo_lab"}, "train": _TRAIN}
    for name, document in documents.items():
        (folder / f"{name}.toml").write_text(tomli_w.dumps(document))
