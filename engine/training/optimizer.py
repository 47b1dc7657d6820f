"""AdamW with gradient clipping and a learning-rate schedule."""

import math
from collections.abc import Callable
from dataclasses import asdict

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


class Optimizer:
    """Updates a float32 master of the weights: in half precision, a small step would round to nothing."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._dtypes = {name: weight.dtype for name, weight in policy.weights().items()}
        self.master = {name: weight.astype(mx.float32) for name, weight in policy.weights().items()}
        self._adam = AdamW(learning_rate=0.0, bias_correction=True)
        self._adam.init(self.master)
        self._apply = self._compiled()
        self.loss_scaler = LossScaler() if float_type(policy.network) == "float16" else None

    @property
    def updates_made(self) -> int:
        return int(self._adam.state["step"])

    def apply(self, gradient: Gradient, train: TrainSettings, step: int) -> Update:
        """It uses the gradient up. If that or its loss is not finite, nothing changes."""
        gradients, gradient.by_weight = gradient.by_weight, {}
        norm = float(mx.sqrt(mx.stack([each.square().sum() for each in gradients.values()]).sum()))
        if not math.isfinite(gradient.loss + norm):
            return Update(finite(gradient.loss), gradient.aux)
        if 0 < train.max_grad_norm < norm:
            gradients = {name: each * (train.max_grad_norm / norm) for name, each in gradients.items()}
        self._adam.learning_rate = learning_rate(train, step)
        adam, numbers = self._adam, ([train.adam_beta1, train.adam_beta2], train.adam_epsilon, train.weight_decay)
        if (adam.betas, adam.eps, adam.weight_decay) != numbers:  # A compiled function keeps those it was traced with.
            (adam.betas, adam.eps, adam.weight_decay), self._apply = numbers, self._compiled()
        before = self.master
        self._adopt(self._apply(gradients, before))
        if self.loss_scaler:
            self.loss_scaler.count_update()
        moved = mx.stack([(self.master[name] - weight).square().sum() for name, weight in before.items()]).sum()
        root_mean_square = math.sqrt(float(moved) / sum(weight.size for weight in before.values()))
        return Update(gradient.loss, gradient.aux, norm, finite(root_mean_square))

    def state(self) -> State:
        arrays = {"updates": self._adam.state["step"]}
        for name, weight in self.master.items():
            moments = self._adam.state[name]
            arrays |= {f"weights/{name}": weight, f"m/{name}": moments["m"], f"v/{name}": moments["v"]}
        return State(arrays, {"loss_scaler": asdict(self.loss_scaler)} if self.loss_scaler else {})

    def restore(self, state: State) -> None:
        """A fork to another method may lack its head, which then starts afresh, or have one too many."""
        stored = {name.removeprefix("weights/") for name in state.arrays if name.startswith("weights/")}
        if not all(map(is_head, stored ^ self.master.keys())):
            raise InputError(
                "The checkpoint's weights do not fit the model as it loads now. The model may have changed, or the "
                "data gained or lost its images, so that another library loads it. Start a new run."
            )
        arrays = self.state().arrays | state.arrays
        self.loss_scaler = self.loss_scaler and LossScaler(**state.values.get("loss_scaler", {}))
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
