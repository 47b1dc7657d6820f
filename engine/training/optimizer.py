"""AdamW with gradient clipping and a learning-rate schedule."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import asdict
from itertools import batched

import mlx.core as mx
from mlx.optimizers import AdamW

from engine.core.errors import InputError
from engine.core.records import finite
from engine.core.state import State
from engine.learners.batch import Update
from engine.models.policy import Policy, Weights, is_head
from engine.models.weights.precision import float_type
from engine.settings import TrainSettings
from engine.training.gradients import Gradient, LossScaler
from engine.training.schedule import learning_rate

# Small weights of one shape are updated together, up to this many numbers at a time.
_BUNDLE_NUMBERS = 1 << 20


class _Bundles:
    """An adapter has hundreds of small weights, and starting an operation on one costs more than its arithmetic."""

    def __init__(self, weights: Weights) -> None:
        by_shape = defaultdict(list)
        for name, weight in weights.items():
            by_shape[weight.shape].append(name)
        self._names = {
            names[0]: names
            for shape, alike in by_shape.items()
            for names in batched(alike, max(1, _BUNDLE_NUMBERS // (math.prod(shape) or 1)) if shape else 1)
        }
        self._order = list(weights)

    def joined(self, weights: Weights) -> Weights:
        return {
            key: mx.concatenate([weights[name] for name in names]) if len(names) > 1 else weights[key]
            for key, names in self._names.items()
        }

    def parted(self, bundles: Weights) -> Weights:
        """Views, not copies."""
        parts: Weights = {}
        for key, names in self._names.items():
            parts.update(
                zip(names, mx.split(bundles[key], len(names)) if len(names) > 1 else [bundles[key]], strict=True)
            )
        return {name: parts[name] for name in self._order}


class Optimizer:
    """Updates a float32 master of the weights: in half precision, a small step would round to nothing."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._dtypes = {name: weight.dtype for name, weight in policy.weights().items()}
        self._bundles = _Bundles(policy.weights())
        master = self._bundles.joined({name: each.astype(mx.float32) for name, each in policy.weights().items()})
        self._adam = AdamW(learning_rate=0.0, bias_correction=True)
        self._adam.init(master)
        self._adopt(master)  # So that float32 weights are views of it, and not a second copy.
        self._apply = self._compiled()
        self.loss_scaler = LossScaler() if float_type(policy.network) == "float16" else None

    @property
    def master(self) -> Weights:
        return self._bundles.parted(self._master)

    @property
    def updates_made(self) -> int:
        return int(self._adam.state["step"])

    def apply(self, gradient: Gradient, train: TrainSettings, step: int) -> Update:
        """It uses the gradient up. If that or its loss is not finite, nothing changes."""
        gradients, gradient.by_weight = self._bundles.joined(gradient.by_weight), {}
        norm = float(mx.sqrt(mx.stack([each.square().sum() for each in gradients.values()]).sum()))
        if not math.isfinite(gradient.loss + norm):
            return Update(finite(gradient.loss), gradient.aux)
        if 0 < train.max_grad_norm < norm:
            gradients = {name: each * (train.max_grad_norm / norm) for name, each in gradients.items()}
        self._adam.learning_rate = learning_rate(train, step)
        adam, numbers = self._adam, ([train.adam_beta1, train.adam_beta2], train.adam_epsilon, train.weight_decay)
        if (adam.betas, adam.eps, adam.weight_decay) != numbers:  # A compiled function keeps those it was traced with.
            (adam.betas, adam.eps, adam.weight_decay), self._apply = numbers, self._compiled()
        before = self._master
        self._adopt(self._apply(gradients, before))
        if self.loss_scaler:
            self.loss_scaler.count_update()
        moved = mx.stack([(self._master[name] - weight).square().sum() for name, weight in before.items()]).sum()
        root_mean_square = math.sqrt(float(moved) / sum(weight.size for weight in before.values()))
        return Update(gradient.loss, gradient.aux, norm, finite(root_mean_square))

    def state(self) -> State:
        arrays = {"updates": self._adam.state["step"]}
        moments = {kind: {key: self._adam.state[key][kind] for key in self._master} for kind in ("m", "v")}
        for kind, bundles in ({"weights": self._master} | moments).items():
            arrays |= {f"{kind}/{name}": each for name, each in self._bundles.parted(bundles).items()}
        mx.eval(arrays)  # Another thread may read them.
        return State(arrays, {"loss_scaler": asdict(self.loss_scaler)} if self.loss_scaler else {})

    def restore(self, state: State) -> None:
        """A fork to another method may lack its head, which then starts afresh, or have one too many."""
        stored = {name.removeprefix("weights/") for name in state.arrays if name.startswith("weights/")}
        if not all(map(is_head, stored ^ self._dtypes.keys())):
            raise InputError(
                "The checkpoint's weights do not fit the model as it loads now. The model may have changed, or the "
                "data gained or lost its images, so that another library loads it. Start a new run."
            )
        arrays = self.state().arrays | state.arrays
        self.loss_scaler = self.loss_scaler and LossScaler(**state.values.get("loss_scaler", {}))
        self._adam.state["step"] = arrays["updates"]
        master, first, second = (
            self._bundles.joined({name: arrays[f"{kind}/{name}"] for name in self._dtypes})
            for kind in ("weights", "m", "v")
        )
        for key in master:
            self._adam.state[key] = {"m": first[key], "v": second[key]}
        self._adopt(master)

    def _compiled(self) -> Callable[[Weights, Weights], Weights]:
        adam = self._adam
        return mx.compile(lambda *arrays: adam.apply_gradients(*arrays), inputs=adam.state, outputs=adam.state)

    def _adopt(self, master: Weights) -> None:
        self._master = master
        weights = {name: weight.astype(self._dtypes[name]) for name, weight in self.master.items()}
        self._policy.set_weights(weights)
        mx.eval(weights, master, self._adam.state)
