"""How far float16's gradient is from float32's, by the size of the step: `python -m benchmarks.float16 [PRESET…]`.

A large step is many micro-batches, each with its share of the loss. One small batch given that share stands for them.
"""

import argparse
from collections.abc import Callable
from contextlib import closing, nullcontext, suppress
from unittest.mock import patch

import numpy as np

from benchmarks.rehearsal import blas_products
from engine.core.control import Control
from engine.learners.batch import LossOutput
from engine.models.policy import Policy
from engine.models.weights.precision import FLOAT_TYPES
from engine.settings import Settings
from engine.settings.loading import load_settings
from engine.tokens.micro_batch import MicroBatch
from engine.training import step
from engine.training.gradients import Gradient, LossScaler, accumulate
from presets import find_toml, with_bundled_paths

STEP_TOKENS = (64, 6400, 32768)
_PRESETS = ("short-answers", "sft", "dpo", "cpo", "simpo", "orpo", "kto", "gkd", "ppo", "reward")


def gradient_errors(settings: Settings, step_tokens: tuple[int, ...], is_scaled: bool = True) -> list[float]:
    """Of the second step, since half of a new adapter has no gradient. Each is a share of float32's norm."""
    errors: list[float] = []

    def comparing(
        policy: Policy, parts: list[MicroBatch], loss_fn: Callable[[MicroBatch], LossOutput], *_: object
    ) -> Gradient:
        def flat(share: float, scaler: LossScaler | None) -> np.ndarray:
            gradient = accumulate(
                policy, parts, lambda part: LossOutput(share * loss_fn(part).loss), Control(), None, scaler
            )
            return np.concatenate([np.ravel(each) / share for each in gradient.by_weight.values()])

        tokens, scaler = sum(each.trained_tokens for part in parts for each in part.sequences), LossScaler()
        gradients = [
            flat(min(1.0, tokens / size), scaler if is_scaled else None) for size in sorted(step_tokens, reverse=True)
        ]
        policy.network.set_dtype(FLOAT_TYPES["float32"])
        exact = flat(1.0, None)
        errors.extend(float(np.linalg.norm(each - exact) / np.linalg.norm(exact)) for each in reversed(gradients))
        raise _Compared

    with closing(step.LanguageTrainer(settings, Control())) as trainer:
        trainer.step(Control())
        with patch.object(step, "accumulate", comparing), suppress(_Compared):
            while True:  # A step whose groups all tie has no gradient.
                trainer.step(Control())
    return errors


class _Compared(Exception):
    pass


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("presets", nargs="*", default=_PRESETS)
    parser.add_argument("--blas", action="store_true", help=blas_products.__doc__)
    parser.add_argument("--unscaled", action="store_true", help="Without loss scaling, for comparison.")
    arguments = parser.parse_args()
    print(
        f"| preset | {' | '.join(f'{size:,} tokens' for size in STEP_TOKENS)} |\n"
        + "|---" * (1 + len(STEP_TOKENS))
        + "|"
    )
    for name in arguments.presets:
        settings = with_bundled_paths(load_settings(find_toml(name), {"model.dtype": "float16", "train.batch_size": 2}))
        with blas_products() if arguments.blas else nullcontext():
            errors = gradient_errors(settings, STEP_TOKENS, not arguments.unscaled)
        print(f"| `{name}` | {' | '.join(f'{error:.2%}' for error in errors)} |", flush=True)


if __name__ == "__main__":
    main()
