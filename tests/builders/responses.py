"""Projects for the methods that learn from given responses, a teacher or a critic, and the models that they consult."""

import json

import mlx.core as mx

from tests.builders.text import write_model, write_project, write_rows

NAMES = ["sft", "dpo", "cpo", "simpo", "orpo", "kto", "gkd", "ppo", "reward"]
PAIRS = [
    {"prompt": f"say {'ab' * (n % 4)}{n}?", "chosen": "aei"[: 1 + n % 3], "rejected": "xyzzy"[: 5 - n % 4]}
    for n in range(14)
]
LABELLED = [
    {"prompt": row["prompt"], "completion": row["rejected" if n % 2 else "chosen"], "label": not n % 2}
    for n, row in enumerate(PAIRS)
]


def rewritten(folder, weights=dict, **config):
    """The model in `folder`, with its weights passed through a function and these keys in its config."""
    changed = weights(mx.load(str(folder / "model.safetensors")))
    mx.eval(changed)
    mx.save_safetensors(str(folder / "model.safetensors"), changed)
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))
    return folder


def write_teacher(folder):
    """Of another architecture, and surer of itself than a random model is."""
    return rewritten(write_model(folder, "qwen3"), lambda all: all | {"lm_head.weight": 4 * all["lm_head.weight"]})


def write_reward_model(folder, architecture="llama", outputs=1, **config):
    """As Hugging Face saves a sequence classifier: a `score` head, and none for tokens."""

    def with_score_head(weights):
        body = {name: weight for name, weight in weights.items() if not name.startswith("lm_head")}
        prefix = "transformer." if architecture == "gpt2" else ""
        head = mx.random.normal((outputs, 64), key=mx.random.key(1))
        return {prefix + name: weight for name, weight in body.items()} | {"score.weight": head}

    return rewritten(write_model(folder, architecture), with_score_head, **config)


def write_method_project(folder, model, name, changes=None, rows=None):
    folder.mkdir(exist_ok=True)
    own = {"method.name": name} | ({} if name == "ppo" else {"rewards": []})
    if name == "gkd":
        own["method.teacher_model"] = str(write_teacher(folder / "teacher"))
    toml = write_project(folder, model, own | (changes or {}))
    if rows or name != "ppo":
        write_rows(folder / "rows.jsonl", rows or (LABELLED if name == "kto" else PAIRS))
    return toml
