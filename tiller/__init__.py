"""Tiller's public Python API, for scripts, notebooks and reward files. Importing it does not load MLX."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from engine.core.errors import InputError, RewardError, TillerError
from engine.rewards.built_in import cer_reward, combined_ocr_reward, exact_match_reward, final_number_reward
from engine.rewards.ocr_metrics import compute_ocr_metrics

if TYPE_CHECKING:
    from tiller.api.runs import Run, check, compare, prune, tasks, train
    from tiller.api.runs import open as open

# Without `open`, which a `from tiller import *` would put in the place of Python's.
__all__ = [
    "InputError",
    "RewardError",
    "Run",
    "TillerError",
    "cer_reward",
    "check",
    "combined_ocr_reward",
    "compare",
    "compute_ocr_metrics",
    "exact_match_reward",
    "final_number_reward",
    "prune",
    "tasks",
    "train",
]


def __getattr__(name: str) -> Any:
    """A reward's process imports this module, and should start without the rest."""
    if name not in ("Run", "check", "compare", "open", "prune", "tasks", "train"):
        raise AttributeError(f"module 'tiller' has no attribute '{name}'")
    return getattr(import_module("tiller.api.runs"), name)
