"""Trains a tiny model of each precision and kind on this device, and measures how far it is from the plain result."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from unittest.mock import patch

import mlx.core as mx
import numpy as np
from mlx import nn
from mlx.utils import tree_flatten, tree_unflatten
from PIL import Image

from engine.core.control import Control
from engine.core.errors import explain
from engine.core.records import LEAST_UPDATE_KEPT, Group, StepResult
from engine.core.state import State
from engine.doctor.tiny_runs import ARCHITECTURES, METHODS, PRECISIONS, picture, tiny_settings, write_model
from engine.host.device import float32_tolerance, on_plain_cpu
from engine.models.memory.budget import Budget
from engine.models.passes import cpu_math
from engine.models.paths import PATHS, PathChoice
from engine.models.policy import Policy, Weights
from engine.models.weights.precision import in_float32
from engine.settings import Settings
from engine.tokens.prompt import Prompt
from engine.trainer import fuse_state
from engine.training.agreement import disagreements
from engine.training.step import LanguageTrainer

# The largest error allowed in a log-probability, and in the gradient as a share of its norm.
TOLERANCES = {"float32": (1e-4, 1e-3), "bfloat16": (0.08, 0.1), "float16": (0.01, 0.02), "4-bit": (0.01, 0.02)}
_ADAM_DECAY = 0.9
_DPO_BETA = 0.1


@dataclass
class Outcome:
    """A figure is None if the trial failed before it was measured."""

    precision: str
    architecture: str
    method: str
    logprob_error: float | None = None
    gradient_error: float | None = None
    resume_error: float | None = None
    export_error: float | None = None
    problems: list[str] = field(default_factory=list)


def run_trials() -> Iterator[Outcome]:
    for precision, architecture, method in product(PRECISIONS, ARCHITECTURES, METHODS):
        if architecture != "large-scores" or precision == "bfloat16":  # The coarsest shows most.
            yield run_trial(precision, architecture, method)


def run_trial(precision: str, architecture: str, method: str) -> Outcome:
    outcome = Outcome(precision, architecture, method)
    # A tiny model's arrays would be too small to take a CPU's quicker functions.
    with tempfile.TemporaryDirectory() as scratch, patch.object(cpu_math, "LEAST_NUMBERS", 0):
        try:
            write_model(model := Path(scratch) / "model", precision, architecture)
            _try(tiny_settings(model, precision, architecture, method), Path(scratch), outcome)
        except Exception as error:  # Whatever it is, the report is the place for it.
            outcome.problems.append(explain(error))
    return outcome


class _CrampedBudget(Budget):
    """Its decoding batch holds only some of a step's rows, and so is refilled."""

    def decoding_rows(self, length: float) -> int:
        return 6


def _trainer(settings: Settings) -> LanguageTrainer:
    """Single turns take the paths of a large step. Episodes copy their prompts, as a small one does."""
    trainer = LanguageTrainer(settings, Control())
    trainer.policy.choose(PathChoice.of(dict.fromkeys(PATHS, True) | {"shared_cache": not settings.environment}))
    if not settings.environment:
        trainer.policy.budget = _CrampedBudget(**vars(trainer.policy.budget))
    return trainer


def _try(settings: Settings, scratch: Path, outcome: Outcome) -> None:
    """The second step is the one compared. In the first, half of a new adapter is zero and has no gradient."""
    control = Control()
    with closing(_trainer(settings)) as trainer:
        obstacles = trainer.policy.probe.obstacles.items()
        outcome.problems += [f"the fast path {name} is not taken, as {cause}" for name, cause in obstacles if cause]
        first, before = trainer.step(control), trainer.state()
        result, after = trainer.step(control), trainer.state()
        outcome.problems += disagreements(first.metrics) or disagreements(result.metrics)
        _compare_with_plain(trainer, before, result, after, outcome)
        (scratch / "adapter").mkdir()
        reports = [trainer.export(scratch / "adapter")]

    before.save(scratch)
    with closing(_trainer(settings)) as resumed:
        resumed.restore(State.load(scratch))
        resumed.step(control)
        arrays = resumed.state().arrays
    outcome.resume_error = max(
        float(mx.abs(arrays[name] - each).max()) for name, each in after.arrays.items() if each.ndim
    )
    if outcome.resume_error != 0:
        outcome.problems.append(f"a resumed step differs from an uninterrupted one by {outcome.resume_error:.2g}")

    (scratch / "fused").mkdir()
    reports.append(fuse_state(settings, after, scratch / "fused", control))
    outcome.export_error = max(report["reload_difference"] for report in reports)
    if (reports[-1]["update_kept"] or 0) < LEAST_UPDATE_KEPT:
        outcome.problems.append("the fused export does not hold the update")


def _compare_with_plain(
    trainer: LanguageTrainer, before: State, result: StepResult, after: State, outcome: Outcome
) -> None:
    weights = {name: before.arrays[f"weights/{name}"] for name in trainer.policy.weights()}
    images = [picture()] if outcome.architecture == "vision" else []
    expected_logprobs, expected = _plain_step(trainer.policy, weights, result.groups, images)
    logprobs = [logprob for group in result.groups for each in group.rollouts for logprob in each.logprobs]
    outcome.logprob_error = float(np.abs(logprobs - expected_logprobs).max())

    moved = {name: after.arrays[f"m/{name}"] - _ADAM_DECAY * before.arrays[f"m/{name}"] for name in weights}
    gradient, plain = (np.concatenate([np.ravel(each[name]) for name in weights]) for each in (moved, expected))
    outcome.gradient_error = float(np.linalg.norm(gradient / (1 - _ADAM_DECAY) - plain) / np.linalg.norm(plain))
    measured = {"log-probabilities are": outcome.logprob_error, "gradient is": outcome.gradient_error}
    for (subject, error_size), usual in zip(measured.items(), TOLERANCES[outcome.precision], strict=True):
        if not error_size <= (allowed := float32_tolerance(usual)):
            outcome.problems.append(f"the {subject} off by {error_size:.2g}, where {allowed:.2g} is allowed")


def _plain_step(
    policy: Policy, weights: Weights, groups: list[Group], images: Sequence[Image.Image]
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """The log-probability of each token of the groups, and the gradient of their loss, for an adapter of `weights`.

    It goes a whole sequence at a time, in float32 on the CPU. It shares neither the passes nor the objectives of
    training, so that a fault in those cannot cancel out.
    """
    prompts = [policy.chat.encode(group.prompt, images) for group in groups]
    with on_plain_cpu():
        network = in_float32(policy.network).train()

        def logprobs() -> list[list[mx.array]]:
            return [
                [
                    _logprobs(policy, network, prompt, each.token_ids) * mx.array(each.mask or 1)
                    for each in group.rollouts
                ]
                for prompt, group in zip(prompts, groups, strict=True)
            ]

        network.update(tree_unflatten([(name, mx.zeros_like(weight)) for name, weight in weights.items()]))
        reference = logprobs()
        network.update(tree_unflatten(list(weights.items())))

        def loss() -> tuple[mx.array, mx.array]:
            by_group = logprobs()
            losses = [_group_loss(*each) for each in zip(groups, by_group, reference, strict=True)]
            return mx.stack(losses).mean(), mx.concatenate([row for rows in by_group for row in rows])

        (_, flat), gradient = nn.value_and_grad(network, loss)()
        return np.array(flat), {name: np.array(each) for name, each in dict(tree_flatten(gradient)).items()}


def _logprobs(policy: Policy, network: nn.Module, prompt: Prompt, completion: list[int]) -> mx.array:
    tokens = mx.array([[*prompt.token_ids, *completion]])
    if inputs := dict(prompt.image_inputs):
        inputs.pop("attention_mask", None)
        logits_1TV = network(tokens, inputs.pop("pixel_values"), **inputs).logits
    else:
        logits_1TV = network(tokens)
    logprobs_T: mx.array = -nn.losses.cross_entropy(
        policy.allowed(logits_1TV[0, len(prompt) - 1 : -1]), mx.array(completion)
    )
    return logprobs_T


def _group_loss(group: Group, logprobs: list[mx.array], reference: list[mx.array]) -> mx.array:
    """DPO's for a pair. Otherwise what GRPO's gradient is the gradient of, on its first iteration."""
    if group.rollouts[0].advantage is None:
        chosen, rejected = (own.sum() - theirs.sum() for own, theirs in zip(logprobs, reference, strict=True))
        return mx.logaddexp(0, -_DPO_BETA * (chosen - rejected))
    return -mx.stack(
        [(each.advantage or 0) * own.sum() / each.length for each, own in zip(group.rollouts, logprobs, strict=True)]
    ).mean()
