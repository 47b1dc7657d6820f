"""What episodes cost, in tokens read and in time spent on a slow tool: `python -m benchmarks.episodes`.

The model is tiny, so that its own time hides no waiting. Its weights are random, and some tokens are whole calls.
"""

import argparse
import json
import string
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from itertools import groupby
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

import engine  # noqa: F401 (loads the BLAS, before MLX)

# isort: split
import mlx.core as mx
from mlx import nn

from engine.core.control import Control
from engine.core.events import Event, HeldOutScored
from engine.core.records import Group, Rollout
from engine.doctor.random_models import chat_template, random_text_network, write_character_tokenizer, write_network
from engine.host.device import prepare_device
from engine.settings.loading import validate
from engine.tasks.student import CONFIG
from engine.training.step import LanguageTrainer

GROUPS, EPISODES_IN_A_GROUP, MOST_TURNS = 4, 8, 4
SLEEP_SECONDS, MOST_RATIO = 0.5, 1.5
_TIMES = "| {} | {:g} | {:.2f} | {:.2f} | {:.1f} | {:.2f} |"
_CODE = '''
import time

def look_up(page: int) -> str:
    """Reads a page.

    Args:
        page: Its number.
    """
    time.sleep({seconds})
    return "x" * page

def characters(response):
    return len(response)
'''


class _KeepsHeldOut(Control):
    groups: list[Group]

    def emit(self, event: Event) -> None:
        if isinstance(event, HeldOutScored):
            self.groups = event.groups


def write_model(folder: Path) -> None:
    """About one token in ten is a call, which ends the turn. So turns and episodes differ in length."""
    calls = [json.dumps({"name": "look_up", "arguments": {"page": page}}) for page in range(1, 11)]
    special = ["<unk>", "<s>", "</s>", "<|end|>"]
    tokens = [*special, *string.printable, *(f"<tool_call>{call}</tool_call>" for call in calls)]
    config = CONFIG | {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 1, "vocab_size": len(tokens)}
    folder.mkdir()
    write_network(folder, random_text_network(config), config)
    vocabulary = {token: index for index, token in enumerate(tokens)}
    write_character_tokenizer(folder, vocabulary, special, {"chat_template": chat_template("")})


def trainer_with_tool(folder: Path, seconds: float) -> LanguageTrainer:
    """On the model in `folder / "model"`. Its weights stay as they are, so every such trainer plays alike."""
    (code := folder / f"sleeps_{round(1000 * seconds)}.py").write_text(_CODE.format(seconds=seconds))
    (rows := folder / "rows.jsonl").write_text("".join(f'{{"prompt": "Find {row}."}}\n' for row in range(64)))
    sampling = {"num_generations": EPISODES_IN_A_GROUP, "max_completion_length": 512, "stop": ["</tool_call>"]}
    document = {
        "model": {"name": str(folder / "model")},
        "data": {"source": str(rows), "holdout": GROUPS},
        "environment": {"file": str(code), "tools": ["look_up"], "max_turns": MOST_TURNS},
        "method": {"name": "grpo", "beta": 0.0, **sampling},
        "train": {"batch_size": GROUPS, "eval_samples": EPISODES_IN_A_GROUP, "learning_rate": 0.0},
        "rewards": [{"name": "characters", "file": str(code)}],
    }
    return LanguageTrainer(validate(document), Control())


def tokens_read(trainer: LanguageTrainer) -> tuple[Counter[str], Counter[str]]:
    """By kind: the tokens of an evaluation, which only samples, and those that entered the embedding during it."""
    held, read, control = Counter[str](), Counter[str](), _KeepsHeldOut()
    embed: Callable[..., Any] = nn.Embedding.__call__

    def counting(layer: nn.Embedding, tokens_BT: mx.array) -> Any:
        if tokens_BT.shape[1] == 1:
            read["turns"] += len(tokens_BT)
        else:
            read["replies" if read["turns"] else "prompts"] += int((tokens_BT != 0).sum())  # 0 is padding.
        return embed(layer, tokens_BT)

    trainer.step(Control())  # The first has trials of the model, which are no part of sampling.
    with patch.object(nn.Embedding, "__call__", counting):
        trainer.evaluate(control)
    for group in control.groups:
        # The last token of a prompt or a reply is the first input of decoding.
        held["prompts"] += len(trainer.policy.chat.tokens_going_on(group.model_input)) - 1
        for is_written, run in (run for rollout in group.rollouts for run in groupby(rollout.mask)):
            held["turns" if is_written else "replies"] += len(list(run)) - (not is_written)
    return held, read


def is_read_once(held: Counter[str], read: Counter[str]) -> bool:
    """Prompts may share their beginning. A finished row is decoded until a quarter of its batch has finished too."""
    return (
        read["prompts"] <= held["prompts"]
        and read["replies"] == held["replies"]
        and read["turns"] < 1.5 * held["turns"]
    )


def timed_step(trainer: LanguageTrainer) -> tuple[float, list[Rollout]]:
    started = time.perf_counter()
    groups = trainer.step(Control()).groups
    return time.perf_counter() - started, [rollout for group in groups for rollout in group.rollouts]


def compare(instant: LanguageTrainer, sleeping: LanguageTrainer, steps: int) -> float:
    """The two take turns at the same steps. The first warms up, and is not counted."""
    print(
        "| step | calls | instant, s | sleeping, s | one episode's sleeps, s | ratio beyond them |\n" + "|---" * 6 + "|"
    )
    rows = []
    for step in range(steps + 1):
        (quick, played), (slow, again) = timed_step(instant), timed_step(sleeping)
        if [each.token_ids for each in played] != [each.token_ids for each in again]:
            raise SystemExit("The tool's speed changed a sample.")
        calls = [sum(len(turn.get("tool_calls", ())) for turn in each.turns) for each in played]
        if step:
            own = SLEEP_SECONDS * max(calls)
            rows.append((sum(calls), quick, slow, own, (slow - own) / quick))
            print(_TIMES.format(step, *rows[-1]), flush=True)
    medians = [median(column) for column in zip(*rows, strict=True)]
    print(_TIMES.format("median", *medians))
    return float(medians[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=7)
    steps = max(1, parser.parse_args().steps)
    prepare_device()
    with tempfile.TemporaryDirectory() as scratch:
        write_model((folder := Path(scratch)) / "model")
        with (
            closing(trainer_with_tool(folder, 0)) as instant,
            closing(trainer_with_tool(folder, SLEEP_SECONDS)) as sleeping,
        ):
            ratio, (held, read) = compare(instant, sleeping, steps), tokens_read(instant)
    print("\n| tokens of | in the episodes | read |\n|---|---|---|")
    print("\n".join(f"| {kind} | {held[kind]} | {read[kind]} |" for kind in ("prompts", "replies", "turns")))
    if not is_read_once(held, read) or ratio > MOST_RATIO:
        raise SystemExit(f"A target is missed: no token read twice, and a ratio within {MOST_RATIO}.")


if __name__ == "__main__":
    main()
