"""An online ridge regression whose true weights may drift: a Kalman filter. Axis letters: N rows, F features."""

from dataclasses import dataclass
from typing import Self

import numpy as np

# A weight's variance before any data, as a share of the noise's.
_PRIOR = 0.25
# The rows over which a weight is expected to drift by about its own size.
_DRIFT_ROWS = 1000


@dataclass(frozen=True)
class Regression:
    """What it sees often it follows closely. What it has not seen for long, one new row can change."""

    weights_F: np.ndarray
    covariance_FF: np.ndarray

    @classmethod
    def untrained(cls, features: int) -> Self:
        return cls(np.zeros(features), _PRIOR * np.eye(features))

    def predict(self, features_NF: np.ndarray) -> np.ndarray:
        return np.asarray(features_NF @ self.weights_F)

    def updated(self, features_NF: np.ndarray, targets_N: np.ndarray) -> "Regression":
        kept = np.exp(-len(targets_N) / _DRIFT_ROWS)
        weights_F, covariance_FF = np.sqrt(kept) * self.weights_F, kept * self.covariance_FF
        covariance_FF[np.diag_indices(len(weights_F))] += (1 - kept) * _PRIOR
        shared_NF = features_NF @ covariance_FF
        root_NN = np.linalg.cholesky(shared_NF @ features_NF.T + np.eye(len(targets_N)))
        # Through the root, the covariance stays exactly symmetric.
        whitening_NN = np.linalg.inv(root_NN)
        gain_NF, errors_N = whitening_NN @ shared_NF, whitening_NN @ (targets_N - features_NF @ weights_F)
        return Regression(weights_F + errors_N @ gain_NF, covariance_FF - gain_NF.T @ gain_NF)
