"""AdamW with gradient clipping and a learning-rate schedule."""

import math
from collections.abc import Callable

import mlx.core as mx
from mlx.optimizers import AdamW

from engine.core.errors import InputError
from engine.models.policy import Policy, Weights, is_head
from engine.settings import TrainSettings
from engine.training.schedule import learning_rate


class Optimizer:
    """Updates a float32 master of the weights: in half precision, a small step would round to nothing."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._dtypes = {name: weight.dtype for name, weight in policy.weights().items()}
        self.master = {name: weight.astype(mx.float32) for name, weight in policy.weights().items()}
        self._adam = AdamW(learning_rate=0.0, bias_correction=True)
        self._adam.init(self.master)
        self._apply = self._compiled()
        # The root mean square of what the last update did to the weights.
        self.last_change = 0.0

    def update(self, gradients: Weights, train: TrainSettings, step: int) -> float | None:
        """The gradient's norm before clipping, or None if it is not finite and nothing was changed."""
        norm = float(mx.sqrt(mx.stack([gradient.square().sum() for gradient in gradients.values()]).sum()))
        if not math.isfinite(norm):
            return None
        if 0 < train.max_grad_norm < norm:
            gradients = {name: gradient * (train.max_grad_norm / norm) for name, gradient in gradients.items()}
        self._adam.learning_rate = learning_rate(train, step)
        if self._adam.weight_decay != train.weight_decay:  # A compiled function keeps the numbers it was traced with.
            self._adam.weight_decay, self._apply = train.weight_decay, self._compiled()
        before = self.master
        self._adopt(self._apply(gradients, before))
        moved = mx.stack([(self.master[name] - weight).square().sum() for name, weight in before.items()]).sum()
        self.last_change = math.sqrt(float(moved) / sum(weight.size for weight in before.values()))
        return norm

    def state(self) -> Weights:
        arrays = {"updates": self._adam.state["step"]}
        for name, weight in self.master.items():
            moments = self._adam.state[name]
            arrays |= {f"weights/{name}": weight, f"m/{name}": moments["m"], f"v/{name}": moments["v"]}
        return arrays

    def restore(self, arrays: Weights) -> None:
        """A fork to another method may lack its head, which then starts afresh, or have one too many."""
        stored = {name.removeprefix("weights/") for name in arrays if name.startswith("weights/")}
        if not all(map(is_head, stored ^ self.master.keys())):
            raise InputError(
                "The checkpoint's weights do not fit the model as it loads now. The model may have changed, or the "
                "data gained or lost its images, so that another library loads it. Start a new run."
            )
        arrays = self.state() | arrays
        self._adam.state["step"] = arrays["updates"]
        for name in self.master:
            self._adam.state[name] = {"m": arrays[f"m/{name}"], "v": arrays[f"v/{name}"]}
        self._adopt({name: arrays[f"weights/{name}"] for name in self.master})

    def _compiled(self) -> Callable[[Weights, Weights], Weights]:
        adam = self._adam
        return mx.compile(lambda *arrays: adam.apply_gradients(*arrays), inputs=adam.state, outputs=adam.state)

    def _adopt(self, master: Weights) -> None:
        self.master = master
        weights = {name: weight.astype(self._dtypes[name]) for name, weight in master.items()}
        self._policy.set_weights(weights)
        mx.eval(weights, master, self._adam.state)
