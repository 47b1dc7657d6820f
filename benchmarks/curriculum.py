"""The tokens that the per-prompt curriculum saves: `python -m benchmarks.curriculum DATA [--seeds N] [--keep FOLDER]`.

It trains with uniform sampling, with the curriculum and with dynamic sampling, and prints how many sampled tokens each
took to reach uniform's best. pass@1 is the probability of the right answer on held-out rows, and so has no noise.
"""

import argparse
import json
import math
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from benchmarks import sums
from engine.core.control import Control, Unshown
from engine.core.randomness import stream
from engine.core.records import Rollout
from engine.learners.planning import plan_passes, with_prefixes
from engine.settings.keys import Changes, with_changes
from engine.settings.loading import validate
from engine.tokens.sequences import TokenSequence
from engine.tokens.tasks import TaskEncoder
from engine.training.step import LanguageTrainer

CONTROL = Unshown(Control())
_RESAMPLES = 1000
ARMS: dict[str, Changes] = {
    "uniform": {},
    "per-prompt": {"curriculum.mode": "per-prompt"},
    "dynamic": {"method.dynamic_sampling": True},
}
# Each point is the tokens sampled so far, the CPU's seconds, pass@1, and the share of all groups that tied.
Curve = list[tuple[float, float, float, float]]


@dataclass(frozen=True)
class Data:
    """Uniform sampling gets `steps`. The other arms get a `share` of its tokens."""

    settings: Callable[[Path], Changes]
    steps: int = 240
    every: int = 10
    share: float = 0.5
    # No arm gets a longer answer right, and measuring it takes time.
    most_words: int = 4


def words(folder: Path) -> Changes:
    """SmolLM2 reverses lists of 2 to 10 words, after two worked examples. It can sometimes reverse the shortest."""
    import reasoning_gym

    def problems(seed: int, size: int, most: int) -> Any:
        return reasoning_gym.create_dataset("word_sequence_reversal", seed=seed, size=size, min_words=2, max_words=most)

    turns = [{"role": "system", "content": "Give only the answer."}]
    for shot in problems(1, 2, 3):
        turns += [{"role": "user", "content": shot["question"]}, {"role": "assistant", "content": shot["answer"]}]
    with (folder / "train.jsonl").open("w") as file:
        for each in problems(9, 4000, 10):
            row = {"prompt": [*turns, {"role": "user", "content": each["question"]}], "answer": each["answer"]}
            print(json.dumps(row), file=file)
    return {
        "model.name": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "data.source": file.name,
        "data.holdout": 120,
        "method.name": "grpo",
        "method.max_completion_length": 24,
        "train.batch_size": 8,
        "rewards.exact_match.function": "exact_match",
    }


DATA = {
    "longer": Data(sums.longer),
    "same-length": Data(sums.same_length),
    "solved": Data(sums.solved),
    "useful": Data(sums.useful, steps=120, share=1.0),
    "words": Data(words, steps=28, every=4),
}


def right_answers(trainer: LanguageTrainer, most_words: int) -> list[list[TokenSequence]]:
    policy, held_out = trainer.policy, trainer.dataset.held_out
    encoder, sequences = TaskEncoder(policy.chat, policy.config, policy.settings), []
    for row in held_out.indices:
        task = encoder.encode(held_out.examples, row, (), to_sample=True)
        if task and len((answer := task.example.answer).split()) <= most_words:
            reply = [
                *policy.chat.tokenizer.encode(answer, add_special_tokens=False),
                policy.chat.tokenizer.eos_token_id,
            ]
            rollout = Rollout(answer, reply, [], "stop")
            sequences.append([TokenSequence.replying(task.prompt, reply, [1.0] * len(reply), rollout)])
    return sequences


def pass_at_1(trainer: LanguageTrainer, answers: list[list[TokenSequence]]) -> float:
    policy, chances = trainer.policy, []
    with policy.arithmetic():
        for part in with_prefixes(policy, plan_passes(policy.budget, answers), CONTROL):
            for sequence, logprobs in zip(part.sequences, np.array(policy.logprobs(part)), strict=True):
                chances.append(math.exp(logprobs[sequence.reply_targets].sum()))
    return fmean(chances)


def train(data: Data, changes: Changes, most_tokens: float) -> Curve:
    settings = validate(with_changes({}, changes))
    with closing(LanguageTrainer(settings, CONTROL)) as trainer:
        answers, copies = right_answers(trainer, data.most_words), getattr(settings.method, "num_generations", 1)
        curve, tokens, seconds, groups, tied = [(0.0, 0.0, pass_at_1(trainer, answers), 0.0)], 0.0, 0.0, 0, 0.0
        for _ in range(data.steps):
            started, metrics = time.process_time(), trainer.step(CONTROL).metrics
            seconds += time.process_time() - started
            sampled = metrics.get("sampled_groups", settings.train.batch_size)
            tokens, tied = tokens + metrics["length"] * copies * sampled, tied + metrics["tied_fraction"] * sampled
            groups += sampled
            if groups >= len(curve) * data.every * settings.train.batch_size or tokens >= most_tokens:
                curve.append((tokens, seconds, pass_at_1(trainer, answers), tied / groups))
            if tokens >= most_tokens:
                break
    return curve


def mean_curve(curves: list[Curve]) -> np.ndarray:
    """Each column's mean over the seeds, with straight lines between the evaluations."""
    tokens = np.linspace(0, min(curve[-1][0] for curve in curves), 1000)
    each = [[np.interp(tokens, points[0], column) for column in points] for points in map(np.transpose, curves)]
    return np.asarray(np.mean(each, axis=0))


def to_uniforms_best(uniform: list[Curve], own: list[Curve]) -> tuple[float, float, float]:
    """An arm's tokens and seconds, and by what factor those tokens are fewer. It is 0 if the arm never gets there."""
    (uniforms, _, passed, _), (tokens, seconds, own_passed, _) = mean_curve(uniform), mean_curve(own)
    has_reached = own_passed >= passed.max()
    if not has_reached.any():
        return math.nan, math.nan, 0.0
    first = has_reached.argmax()
    return tokens[first], seconds[first], uniforms[passed.argmax()] / max(tokens[first], 1)


def table(curves: dict[str, list[Curve]]) -> str:
    """The factor's 95% interval comes from resampling the seeds."""
    uniform, passed = curves["uniform"], mean_curve(curves["uniform"])[2]
    resamples = stream("seeds").integers(len(uniform), size=(_RESAMPLES, len(uniform)))
    lines = [f"From {passed[0]:.3f} to uniform's best, {passed.max():.3f}:", ""]
    lines += ["| arm | tied | tokens | fewer by | CPU seconds | at the end |", "|---" * 6 + "|"]
    for arm, own in curves.items():
        tokens, seconds, factor = to_uniforms_best(uniform, own)
        factors = [to_uniforms_best([uniform[n] for n in seeds], [own[n] for n in seeds])[2] for seeds in resamples]
        low, high = np.percentile(factors, [2.5, 97.5])
        cells = f"{tokens:,.0f} | {factor:.1f}× [{low:.1f}, {high:.1f}] | {seconds:.0f}"
        last_tokens, _, last_passed, tied = mean_curve(own)[:, -1]
        end = f"{last_passed:.3f} at {last_tokens:,.0f}"
        lines.append(f"| {arm} | {tied:.0%} | {cells if factor else 'not reached | |'} | {end} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", choices=DATA)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--arms", nargs="*", choices=[*ARMS][1:], default=[*ARMS][1:], help="Besides uniform.")
    parser.add_argument("--keep", type=Path, help="A folder for the curves. Those already in it are not made again.")
    arguments = parser.parse_args()
    data, curves = DATA[arguments.data], {arm: list[Curve]() for arm in ("uniform", *arguments.arms)}
    with tempfile.TemporaryDirectory() as scratch:
        (folder := (arguments.keep or Path(scratch)).resolve() / arguments.data).mkdir(parents=True, exist_ok=True)
        changes = data.settings(folder)
        for seed, arm in ((seed, arm) for seed in range(arguments.seeds) for arm in curves):
            if not (file := folder / f"{arm}-{seed}.json").exists():
                most = math.inf if arm == "uniform" else data.share * curves["uniform"][seed][-1][0]
                file.write_text(json.dumps(train(data, changes | ARMS[arm] | {"seed": seed}, most)))
            curves[arm].append(json.loads(file.read_text()))
    print(table(curves))


if __name__ == "__main__":
    main()
