"""The learning rate of each step."""

import math

from engine.settings import TrainSettings


def learning_rate(train: TrainSettings, step: int) -> float:
    """The rate of a step, counted from 1. No step gets a rate of 0."""
    warm_up = train.warmup_steps or math.ceil(round(train.warmup_ratio * train.steps, 9))
    if step <= warm_up:
        return train.learning_rate * step / warm_up
    if train.lr_schedule == "constant":
        return train.learning_rate
    elapsed = (step - warm_up - 1) / max(train.steps - warm_up, 1)
    factor = 1 - elapsed if train.lr_schedule == "linear" else (1 + math.cos(math.pi * elapsed)) / 2
    return train.min_learning_rate + (train.learning_rate - train.min_learning_rate) * factor
