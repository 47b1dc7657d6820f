"""Tries a model's passes before trusting them. mlx-lm has many architectures, and adds more."""

from collections.abc import Callable

import mlx.core as mx
from mlx import nn
from mlx.utils import tree_flatten
from mlx_lm.models.cache import make_prompt_cache

from engine.core.errors import InputError
from engine.host.device import float32_tolerance
from engine.models.passes.common_prefix import read_stem
from engine.models.passes.decoding import Decoder, TextDecoder
from engine.models.passes.logprobs import plain_logprobs, shared_prompt_logits, shared_prompt_logprobs, token_logprobs
from engine.models.passes.shared_prompt import prefill, spread
from engine.models.passes.training_mode import training_mode
from engine.models.weights.precision import computing_in_float32, float_type

# In mean log-probability. Half precision alone moves it by hundredths, which would hide a wrong mask or position.
TOLERANCE = 1e-3
_HALF_PRECISION_TOLERANCE = 0.25
# What a model's code raises when it is called in a way that it does not support.
MODEL_ERRORS = (AttributeError, TypeError, ValueError, RuntimeError, LookupError, AssertionError)

Difference = Callable[[nn.Module], float]


class Trial:
    """Two prompts of different lengths, with two completions each."""

    def __init__(self, network: nn.Module, tokens: list[int]) -> None:
        tokens = tokens * 12
        self._network, self._prompts = network, [tokens[:2], tokens[:9]]
        self._completions = [tokens[2:5], tokens[3:6], tokens[9:12], tokens[8:11]]

    def why_prompts_cannot_be_shared(self) -> str | None:
        def difference(network: nn.Module) -> float:
            return float(mx.abs(self._shared(network) - self._plain(network)).mean())

        return why_passes_disagree(self._network, difference, lambda: self._shared(self._network))

    def why_passes_cannot_share(self, stem_tokens: int = 0, one_copy: bool = False) -> str | None:
        """Both prompts are given a beginning of that length."""
        beginning = (self._prompts[1] * stem_tokens)[:stem_tokens]
        prompts, targets_BT = [beginning + prompt for prompt in self._prompts], mx.array(self._completions)

        def shared(network: nn.Module) -> mx.array:
            prefix = prefill(network, prompts, read_stem(network, beginning) if beginning else None)
            return token_logprobs(shared_prompt_logits(network, prompts, targets_BT, prefix, one_copy), targets_BT, 1.0)

        def difference(network: nn.Module) -> float:
            return float(mx.abs(shared(network) - plain_logprobs(network, prompts, self._completions, 1.0)).mean())

        return why_passes_disagree(self._network, difference, lambda: shared(self._network))

    def why_plain_sampling_is_wrong(self) -> str | None:
        """The plain path still samples through the model's cache, but trains without it."""

        def difference(network: nn.Module) -> float:
            prompt, targets_BT = self._prompts[1], mx.array(self._completions[2:])
            decoder = TextDecoder(network, make_prompt_cache(network), mx.array([prompt] * 2), can_drop_rows=False)
            logits_BTV = mx.stack([decoder.first_logits(), *map(decoder.next_logits, targets_BT.T[:-1])], axis=1)
            return float(mx.abs(token_logprobs(logits_BTV, targets_BT, 1.0) - self._plain(network)[2:]).mean())

        return why_passes_disagree(self._network, difference)

    def decoder(self, network: nn.Module, one_copy: bool = False) -> Decoder:
        last_B1 = mx.repeat(mx.array([prompt[-1:] for prompt in self._prompts]), 2, axis=0)
        return TextDecoder(
            network, spread(prefill(network, self._prompts), 2, 4, one_copy), last_B1, can_drop_rows=True
        )

    def require_gradient(self) -> None:
        require_gradient(self._network, lambda: self._plain(self._network))

    def _shared(self, network: nn.Module) -> mx.array:
        return shared_prompt_logprobs(network, self._prompts, self._completions, 1.0)

    def _plain(self, network: nn.Module) -> mx.array:
        return plain_logprobs(network, self._prompts, self._completions, 1.0)


def why_passes_disagree(
    network: nn.Module, difference: Difference, differentiated: Callable[[], mx.array] | None = None
) -> str | None:
    """A half-precision network is tried loosely as it is, and then closely with its rounding taken away."""
    trials = [(network, _HALF_PRECISION_TOLERANCE)] if float_type(network) != "float32" else []
    trials.append((computing_in_float32(network), float32_tolerance(TOLERANCE)))
    try:
        for tried, tolerance in trials:
            if not (moved := difference(tried)) <= tolerance:
                return f"its log-probabilities moved by {moved:.2g}."
        if differentiated:
            check_gradient(network, differentiated)
    except MODEL_ERRORS as error:
        return f"{type(error).__name__}: {error}"
    return None


def check_gradient(network: nn.Module, compute: Callable[[], mx.array]) -> None:
    """Building the gradient's graph finds an operation that has none. It need not be evaluated."""
    if tree_flatten(network.trainable_parameters()):
        with training_mode(network):
            nn.value_and_grad(network, lambda: compute().sum())()


def require_gradient(network: nn.Module, plain_pass: Callable[[], mx.array]) -> None:
    """The plain path is the last resort. RWKV7, for one, runs a Metal kernel even in training mode."""
    try:
        mx.eval(plain_pass())
    except MODEL_ERRORS as error:  # On a CPU, MLX has no half-precision product for a mixture of experts.
        precision = float_type(network)
        advice = "Choose another model." if precision == "float32" else "Try model.dtype = float32."
        raise InputError(
            f"model.name: {type(network).__module__} does not run on this device in {precision} "
            f"({error!s:.200}). {advice}"
        ) from error
    try:
        check_gradient(network, plain_pass)
    except MODEL_ERRORS as error:
        raise InputError(
            f"model.name: {type(network).__module__} cannot be trained on this device, because in training mode it "
            f"runs a kernel that has no gradient ({error!s:.200}). Choose a model of another architecture."
        ) from error
