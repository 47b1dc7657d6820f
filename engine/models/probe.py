"""Tries each fast path against the plain pass before trusting it. The libraries have hundreds of architectures.

Axis letters: B completions, T tokens, N some of those tokens, V vocabulary.
"""

from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from functools import cached_property

import mlx.core as mx
from mlx import nn
from mlx.utils import tree_flatten

from engine.core.control import Control
from engine.core.errors import InputError
from engine.core.events import Notice
from engine.core.records import Rollout
from engine.host.device import float32_tolerance, on_cpu
from engine.host.metal import failure_of
from engine.models.backend import MODEL_ERRORS, Backend, FastPaths
from engine.models.passes.decoding import Decoder, RowCache
from engine.models.passes.logprobs import token_logprobs
from engine.models.passes.output_head import OutputHead
from engine.models.passes.projections import FusedProjections, with_active_adapters
from engine.models.passes.shared_prompt import read_common_prefix
from engine.models.passes.training_mode import training_mode
from engine.models.weights.precision import computing_in_float32, float_type
from engine.settings import Settings
from engine.tokens.micro_batch import LEAST_WIDTH, MicroBatch
from engine.tokens.prompt import Prompt
from engine.tokens.sequences import TokenSequence

# In mean log-probability. Half precision alone moves it by hundredths, which would hide a wrong mask or position.
_TOLERANCE, _HALF_PRECISION_TOLERANCE = 1e-3, 0.25
# A text backend's two prompts begin with at least this many tokens in common.
COMMON_TOKENS = 5
_COPIES, _WIDTH, _DECODED_TOKENS = 2, 6, 3
# For each row: how many tokens it has written when it leaves its batch, and read when it writes again.
_SPANS = ((1, 4), (2, 3), (1, 3), (2, 4))
# Those that go on after that, which leaves the two prompts with unequal numbers.
_KEPT = [0, 1, 3]
_NOTICES = {
    "plain_sampling": "Do not trust this model's samples. Through its own cache, {}",
    "prompt_sharing": "This model takes the slower plain path, as it cannot share prompts: {}",
    "refilling": "This model plays its episodes one at a time, as it cannot join them in a batch: {}",
}


def wanted_paths(settings: Settings, lacking: set[str], trains: bool = True) -> FastPaths:
    """Those that `train.fast_paths` allows, and that the run has a use for."""
    method, allowed = settings.method, settings.train.fast_paths
    asks_general = settings.train.general_check or settings.train.replay > 0
    decodes = trains and (method.sampling is not None or settings.scores_held_out or asks_general)
    useful = FastPaths(
        prompt_sharing=True,
        common_prefix=decodes or method.scores_samples,
        shared_cache=decodes or method.scores_samples,
        refilling=decodes,
        # Dropout's masks follow from a pass's shape, and rows that shared a token would share its mask.
        packing=not method.scores_samples and not settings.lora.dropout,
        fused_projections=trains,
        lean_gradients=trains,
        cpu_math=on_cpu(),
    )
    barred = [name for name in asdict(useful) if name in lacking or (allowed is not None and name not in allowed)]
    wanted = replace(useful, **dict.fromkeys(barred, False))
    return wanted if wanted.prompt_sharing else FastPaths(cpu_math=wanted.cpu_math)


class Probe:
    """`obstacles` has each path that has been tried, with why it cannot be taken, or None. None is tried twice."""

    def __init__(self, backend: Backend, trains: bool = True) -> None:
        self._backend, self._trains, self._told = backend, trains, set[str]()
        self.obstacles: dict[str, str | None] = {}

    def passing(self, wanted: FastPaths) -> FastPaths:
        network = with_active_adapters(self._backend.network)
        # A half-precision network is tried loosely as it is, and then closely with its rounding taken away.
        trials = [_Trial(self._backend, computing_in_float32(network), float32_tolerance(_TOLERANCE))]
        if float_type(network) != "float32":
            trials.insert(0, _Trial(self._backend, network, _HALF_PRECISION_TOLERANCE))

        def passes(name: str) -> bool:
            if name not in self.obstacles:
                self.obstacles[name] = _obstacle(trials, name)
            return self.obstacles[name] is None

        if wanted.prompt_sharing and passes("prompt_sharing"):
            return replace(wanted, **{name: passes(name) for name in _CHECKS if getattr(wanted, name, False)})
        _require_gradient(trials[0])
        if self._trains:  # The plain path still samples through the model's cache, but trains without it.
            passes("plain_sampling")
        return FastPaths(cpu_math=wanted.cpu_math)

    def report(self, settings: Settings, control: Control) -> None:
        """Says once what a user should know of what it has found."""
        for name, notice in _NOTICES.items():
            if self.obstacles.get(name) and name not in self._told and (name != "refilling" or settings.environment):
                self._told.add(name)
                control.emit(Notice(notice.format(self.obstacles[name])))


class _Trial:
    """Two completions of each of two prompts, through the backend's own passes. A check gives how far it is off."""

    def __init__(self, backend: Backend, network: nn.Module, tolerance: float) -> None:
        (self.backend, self._prompts), self.tolerance = backend.for_probe(network), tolerance
        self._rows = [(backend.sample_tokens * 9)[start : start + _WIDTH] for start in range(len(_SPANS))]
        self._targets_BT = mx.array(self._rows)

    def logprobs(self, paths: FastPaths) -> mx.array:
        sequences = [
            TokenSequence.replying(self._prompts[row // _COPIES], reply, [1.0] * _WIDTH, Rollout("", reply, [], "stop"))
            for row, reply in enumerate(self._rows)
        ]
        batch = MicroBatch([sequences[:_COPIES], sequences[_COPIES:]], is_packed=paths.packing)
        if paths.common_prefix:
            batch.prefix = read_common_prefix(self.backend.network, self._prompts[0].token_ids[:COMMON_TOKENS])
        return token_logprobs(self.backend.outputs(batch, paths), self._targets_BT, 1.0)

    @cached_property
    def plain_BT(self) -> mx.array:
        return self.logprobs(FastPaths())

    def scoring(self, paths: FastPaths) -> float:
        return float(mx.abs(self.logprobs(paths) - self.plain_BT).mean())

    def lean_scoring(self, paths: FastPaths) -> float:
        mx.eval(self.plain_BT)  # Before the functions are replaced.
        with training_mode(self.backend.network, is_lean=True):
            return self.scoring(paths)

    def decoding(self, paths: FastPaths) -> float:
        logits, done = [], 0
        for decoder in self._decoders(paths):
            inputs_TB = self._targets_BT[done : (done := done + len(decoder)), : _DECODED_TOKENS - 1].T
            logits.append(mx.stack([decoder.logits_BV, *map(decoder.read, inputs_TB)], axis=1).flatten(0, 1))
            if decoder.can_drop_rows:
                decoder.keep(mx.array([0]))
        return self._error(logits, [(row, column) for row in range(done) for column in range(_DECODED_TOKENS)])

    def fused_decoding(self, paths: FastPaths) -> float:
        mx.eval(self.plain_BT)  # Before the layers are replaced.
        with FusedProjections(self.backend.network, is_decoding=True).applied():
            return self.decoding(paths)

    def resuming(self, paths: FastPaths) -> float:
        """Rows leave their batch at different times and join a new one, as the turns of episodes do."""
        [decoder], left = self._decoders(paths), dict[int, RowCache]()
        for read, tokens_B in enumerate(self._targets_BT.T[:2], 1):
            decoder.read(tokens_B)
            left |= {row: decoder.extract(row) for row, (start, _) in enumerate(_SPANS) if start == read}
        unread = [row[start:end] for row, (start, end) in zip(self._rows, _SPANS, strict=True)]
        decoder = self.backend.resumed([left[row] for row in sorted(left)], unread, _WIDTH)
        logits = [decoder.logits_BV]
        decoder.keep(mx.array(_KEPT))
        logits.append(decoder.read(mx.array([self._rows[row][_SPANS[row][1]] for row in _KEPT])))
        decoder.extract(1)
        places = [(row, end) for row, (_, end) in enumerate(_SPANS)] + [(row, _SPANS[row][1] + 1) for row in _KEPT]
        return self._error(logits, places)

    def _decoders(self, paths: FastPaths) -> Iterator[Decoder]:
        return self.backend.decoders(self._prompts, _COPIES, lambda: None, _WIDTH, paths)

    def _error(self, logits: list[mx.array], places: list[tuple[int, int]]) -> float:
        rows_N, columns_N = mx.array(places).T
        logprobs_N = token_logprobs(mx.concatenate(logits), self._targets_BT[rows_N, columns_N], 1.0)
        return float(mx.abs(logprobs_N - self.plain_BT[rows_N, columns_N]).mean())


_CHECKS = {
    "plain_sampling": [_Trial.decoding],
    "prompt_sharing": [_Trial.scoring, _Trial.decoding],
    "common_prefix": [_Trial.scoring],
    "shared_cache": [_Trial.scoring, _Trial.resuming],
    "refilling": [_Trial.resuming],
    "packing": [_Trial.scoring],
    "fused_projections": [_Trial.fused_decoding],
    "lean_gradients": [_Trial.lean_scoring],
}


def _obstacle(trials: list[_Trial], name: str) -> str | None:
    paths = FastPaths() if name == "plain_sampling" else FastPaths(**{"prompt_sharing": True, name: True})
    try:
        for trial in trials:
            for check in _CHECKS[name]:
                if not (moved := check(trial, paths)) <= trial.tolerance:
                    return f"its log-probabilities moved by {moved:.2g}."
        if _Trial.scoring in _CHECKS[name]:
            check_gradient(trials[0].backend.network, lambda: trials[0].logprobs(paths))
    except MODEL_ERRORS as error:
        _raise_if_of_the_device(error)
        return f"{type(error).__name__}: {error}"
    return None


def _raise_if_of_the_device(error: Exception) -> None:
    """Taken for a fault of the model, a passing failure would put a resumed run on other paths."""
    if failure_of(error):
        raise error


def check_gradient(network: nn.Module, compute: Callable[[], mx.array]) -> None:
    """Building the gradient's graph finds an operation that has none. It need not be evaluated."""
    if tree_flatten(network.trainable_parameters()):
        with training_mode(network):
            nn.value_and_grad(network, lambda: compute().sum())()


def _require_gradient(trial: _Trial) -> None:
    """The plain path is the last resort. RWKV7, for one, runs a Metal kernel even in training mode."""
    network = trial.backend.network
    try:
        mx.eval(trial.plain_BT)
    except MODEL_ERRORS as error:  # On a CPU, MLX has no half-precision product for a mixture of experts.
        precision = float_type(network)
        advice = "Choose another model." if precision == "float32" else "Try model.dtype = float32."
        raise InputError(
            f"model.name: {type(network).__module__} does not run on this device in {precision} "
            f"({error!s:.200}). {advice}"
        ) from error
    try:
        check_gradient(network, lambda: trial.logprobs(FastPaths()))
    except MODEL_ERRORS as error:
        raise InputError(
            f"model.name: {type(network).__module__} cannot be trained on this device, because in training mode it "
            f"runs a kernel that has no gradient ({error!s:.200}). Choose a model of another architecture."
        ) from error


def find_output_head(backend: Backend) -> OutputHead:
    """Each layer of the vocabulary's size is tried. One is trusted only if it gives the model's own logits."""
    widened, prompt = computing_in_float32(backend.network), Prompt(backend.sample_tokens[:LEAST_WIDTH])
    expected, tolerance = backend.logits(widened, prompt), float32_tolerance(_TOLERANCE)
    for name, module in widened.named_modules():
        if isinstance(weight := module.get("weight"), mx.array) and weight.shape[:1] == expected.shape[-1:]:
            head = OutputHead(widened, tuple(name.split(".")))
            try:
                with head.bypassed():
                    hidden = backend.logits(widened, prompt)
                if hidden.shape != expected.shape and mx.abs(head(hidden) - expected).max() <= tolerance:
                    return OutputHead(backend.network, head.path)
            except MODEL_ERRORS as error:
                _raise_if_of_the_device(error)
    return OutputHead(backend.network)
