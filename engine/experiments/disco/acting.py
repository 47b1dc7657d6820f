"""The policy that plays. Environments run on the host, so a small policy runs there too, and waits for no GPU."""

from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from engine.core.errors import TillerError
from engine.experiments.disco.agent import policy_layers
from engine.experiments.disco.layers import Dense, Weights, mlp
from engine.host.arrays import in_quicker_library

# Of multiplications for one step of all environments. Beyond it, the work outweighs a round trip to the device.
MOST_HOST_WORK = 1 << 25


class Actor:
    """Of the weights as they are now."""

    def __init__(self, agent: Weights, players: int) -> None:
        layers = in_quicker_library(policy_layers)(agent)
        mx.eval(layers)
        self._as_array: Any = np.asarray if players * sum(w.size for w, _ in layers) <= MOST_HOST_WORK else mx.asarray
        self._layers = [Dense(*map(self._as_array, layer)) for layer in layers]

    def logits(self, observations: NDArray[Any]) -> NDArray[Any]:
        with np.errstate(all="ignore"):
            logits = np.asarray(mlp(self._layers, self._as_array(observations)))
        if not np.isfinite(logits).all():
            raise TillerError(
                "The agent's policy is not finite. Fork from an earlier step, with a lower learning rate."
            )
        return logits
