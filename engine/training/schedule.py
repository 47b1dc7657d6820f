"""The learning rate of each step."""

import math

from engine.settings import TrainSettings


def learning_rate(train: TrainSettings, step: int) -> float:
    """The rate of a step, counted from 1. No step gets a rate of 0."""
    if step <= train.warmup_steps:
        return train.learning_rate * step / train.warmup_steps
    elapsed = (step - train.warmup_steps - 1) / max(train.steps - train.warmup_steps, 1)
    factors = {"constant": 1.0, "linear": 1 - elapsed, "cosine": (1 + math.cos(math.pi * elapsed)) / 2}
    return train.learning_rate * factors[train.lr_schedule]
