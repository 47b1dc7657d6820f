"""Tries the shared prompt on a model before trusting it. mlx-lm has many architectures, and adds more."""

from collections.abc import Callable

import mlx.core as mx
from mlx import nn
from mlx.utils import tree_flatten

from engine.models.logprobs import plain_logprobs, shared_prompt_logprobs

# In mean log-probability. Half precision alone moves it by hundredths; a wrong mask or position by more.
_TOLERANCE = 1e-3
_HALF_PRECISION_TOLERANCE = 0.25
# What a model's code raises when it is called in a way that it does not support.
MODEL_ERRORS = (AttributeError, TypeError, ValueError, RuntimeError, LookupError, AssertionError)


def why_prompts_cannot_be_shared(network: nn.Module, tokens: list[int]) -> str | None:
    tokens = tokens * 12
    prompts = [tokens[:2], tokens[:9]]
    completions = [tokens[2:5], tokens[3:6], tokens[9:12], tokens[8:11]]

    def shared() -> mx.array:
        return shared_prompt_logprobs(network, prompts, completions, 1.0)

    try:
        difference = float(mx.abs(shared() - plain_logprobs(network, prompts, completions, 1.0)).mean())
        check_gradient(network, shared)
    except MODEL_ERRORS as error:
        return f"{type(error).__name__}: {error}"
    return why_too_far(network, difference)


def check_gradient(network: nn.Module, compute: Callable[[], mx.array]) -> None:
    """Building the gradient's graph finds an operation that has none. It need not be evaluated."""
    if tree_flatten(network.trainable_parameters()):
        network.train()
        try:
            nn.value_and_grad(network, lambda: compute().sum())()
        finally:
            network.eval()


def why_too_far(network: nn.Module, difference: float) -> str | None:
    return None if difference <= tolerance_for(network) else f"its log-probabilities moved by {difference:.2g}."


def tolerance_for(network: nn.Module) -> float:
    dtypes = {weight.dtype for weight in dict(tree_flatten(network.parameters())).values()}
    return _HALF_PRECISION_TOLERANCE if dtypes & {mx.float16, mx.bfloat16} else _TOLERANCE
