"""Loss scaling (Micikevicius et al. 2018): float16 cannot hold the gradient of a mean over thousands of tokens."""

from dataclasses import dataclass

# An overflow costs only the pass that is done again, so the scale starts high and keeps trying to rise.
_FIRST_SCALE, _LEAST_SCALE, _MOST_SCALE = 2.0**24, 2.0**-8, 2.0**40
_BACKOFF, _GROWTH, _UPDATES_BEFORE_GROWTH = 4, 2, 10


@dataclass
class LossScaler:
    """The scale is a power of two, so that multiplying and dividing by it rounds nothing."""

    scale: float = _FIRST_SCALE
    clean_updates: int = 0

    def scales_to_try(self) -> list[float]:
        scales = [self.scale]
        while scales[-1] > _LEAST_SCALE:
            scales.append(scales[-1] / _BACKOFF)
        return scales

    def back_off_to(self, scale: float) -> None:
        if scale < self.scale:
            self.scale, self.clean_updates = scale, 0

    def count_update(self) -> None:
        self.clean_updates += 1
        if self.clean_updates >= _UPDATES_BEFORE_GROWTH:
            self.scale, self.clean_updates = min(_MOST_SCALE, self.scale * _GROWTH), 0
