"""Which fast paths a session takes. It is settled as the session begins, and kept in every checkpoint."""

import math
from dataclasses import asdict, dataclass, field, replace
from typing import Self

from engine.host.device import bytes_worth_sharing, device_name, keeps_fused_attention
from engine.models.backend import FastPaths
from engine.settings import Settings

PATHS = tuple(asdict(FastPaths()))
# These put Tiller's own attention in the place of one call of MLX's fused kernel.
_OWN_ATTENTION = ("shared_cache", "packing")


@dataclass(frozen=True)
class PathChoice:
    device: str
    # Those to take while `train.fast_paths` is unset.
    preferred: list[str]
    # How much of one layer's cache must be copies of prompts for `shared_cache` to be taken.
    least_shared_bytes: float
    # Each value of `train.fast_paths` under which the trainer disagreed with the sampler, as the plain path did not.
    faulty: list[list[str] | None] = field(default_factory=list)

    @classmethod
    def of(cls, is_quicker: dict[str, bool]) -> Self:
        """For this device, from what has been timed on it."""
        unproven = _OWN_ATTENTION if keeps_fused_attention() else ()
        preferred = [name for name in PATHS if is_quicker.get(name, name not in unproven)]
        return cls(device_name(), preferred, 0 if is_quicker.get("shared_cache") else bytes_worth_sharing())

    def barred(self, settings: Settings) -> set[str]:
        """A list in the settings overrules the preference. Memory may force `shared_cache`, so that stays at hand."""
        listed = settings.train.fast_paths
        if listed in self.faulty:
            return set(PATHS)
        return set(PATHS) - {*self.preferred, "shared_cache"} if listed is None else set()

    def sharing_threshold(self, settings: Settings) -> float:
        is_chosen = settings.train.fast_paths is not None or "shared_cache" in self.preferred
        return self.least_shared_bytes if is_chosen else math.inf

    def made_plain(self, settings: Settings) -> Self:
        """Until `train.fast_paths` is changed."""
        listed = settings.train.fast_paths
        return replace(self, faulty=[*self.faulty, None if listed is None else list(listed)])
