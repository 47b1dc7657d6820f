"""Trains the addition task's student: `python -m engine.tasks.student FOLDER`.

A tiny character model gets supervised steps until it is partly right on the three middle buckets. It meets
1+1 rarely and 3+1 never, so that the bandit has an easy bucket, learnable ones and a hopeless one.
"""

import argparse
import json
from collections.abc import Callable, Mapping
from pathlib import Path

import mlx.core as mx
from mlx import nn
from mlx.optimizers import Adam
from mlx.utils import tree_flatten
from mlx_lm.models import llama
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors

from engine.core.randomness import stream
from engine.host.device import prepare_device
from engine.models.passes.shared_prompt import padded
from engine.tasks import addition

VOCABULARY = {token: index for index, token in enumerate(["<unk>", "<s>", "</s>", *"0123456789+="])}
CONFIG = {
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "rms_norm_eps": 1e-5,
    "vocab_size": len(VOCABULARY),
    "tie_word_embeddings": False,
    "bos_token_id": VOCABULARY["<s>"],
    "eos_token_id": VOCABULARY["</s>"],
}
BUCKET_SHARES = {"1+1": 0.01, "2+1": 0.25, "1+2": 0.25, "2+2": 0.49}
MIDDLE_BUCKETS = addition.BUCKETS[1:4]
STOPPING_BAND = (0.3, 0.5)
BATCH_SIZE = 64
MOST_STEPS = 3000

Row = dict[str, str]


def build_tokenizer() -> Tokenizer:
    tokenizer = Tokenizer(models.WordLevel(VOCABULARY, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex("."), "isolated")
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", VOCABULARY["<s>"])])
    tokenizer.decoder = decoders.Fuse()
    return tokenizer


def answer_logprobs(network: nn.Module, tokenizer: Tokenizer, rows: list[Row]) -> mx.array:
    """Each row's summed log-probability of its answer and the end token."""
    tokens = [[*tokenizer.encode(row["prompt"] + row["answer"]).ids, VOCABULARY["</s>"]] for row in rows]
    mask = padded([[0] * len(row["prompt"]) + [1] * (len(row["answer"]) + 1) for row in rows])
    inputs = padded(tokens)
    return -(nn.losses.cross_entropy(network(inputs[:, :-1]), inputs[:, 1:]) * mask).sum(axis=1)


def train_student(folder: Path, seed: int) -> dict[str, float]:
    """Write the student to `folder`, and give its expected pass@1 on training rows of each bucket."""
    prepare_device()
    tokenizer, random = build_tokenizer(), stream(seed, "student")
    rows = addition.splits()["train"]
    by_bucket = {name: [row for row in rows if row["bucket"] == name] for name in addition.BUCKETS}
    mx.random.seed(seed)
    network, optimizer = llama.Model(llama.ModelArgs.from_dict(CONFIG)), Adam(1e-3)
    gradient = nn.value_and_grad(network, lambda batch: -answer_logprobs(network, tokenizer, batch).mean())
    for step in range(1, MOST_STEPS + 1):
        buckets = random.choice(list(BUCKET_SHARES), BATCH_SIZE, p=list(BUCKET_SHARES.values()))
        batch = [by_bucket[name][random.integers(len(by_bucket[name]))] for name in buckets]
        optimizer.update(network, gradient(batch)[1])
        mx.eval(network.parameters(), optimizer.state)
        if step % 10 == 0:
            passed = {
                name: float(mx.exp(answer_logprobs(network, tokenizer, bucket[:200])).mean())
                for name, bucket in by_bucket.items()
            }
            if all(STOPPING_BAND[0] <= passed[name] <= STOPPING_BAND[1] for name in MIDDLE_BUCKETS):
                save(network, tokenizer, folder, CONFIG)
                return passed
    raise SystemExit(f"With seed {seed} the middle buckets were never in the band together. Try another seed.")


def save(network: nn.Module, tokenizer: Tokenizer, folder: Path, config: Mapping[str, object], **options: str) -> None:
    """`options` join the tokenizer's config."""
    folder.mkdir(parents=True, exist_ok=True)
    mx.save_safetensors(str(folder / "model.safetensors"), dict(tree_flatten(network.parameters())))
    tokenizer.save(str(folder / "tokenizer.json"))
    special = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    files = {
        "config.json": config,
        "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast", **special, **options},
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content, indent=2) + "\n")


def main(train: Callable[[Path, int], object], description: str, seed: int) -> None:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed", type=int, default=seed)
    arguments = parser.parse_args()
    print(json.dumps(train(arguments.folder, arguments.seed)))


if __name__ == "__main__":
    main(train_student, __doc__, seed=1)
