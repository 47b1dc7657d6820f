"""Refuses sizes that no machine could run. Only new and edited values are checked, so a stored run always opens."""

from collections.abc import Collection

from engine.core.errors import InputError
from engine.core.limits import LARGEST_SETTINGS, MOST_COMPLETIONS_PER_STEP
from engine.settings.keys import flatten
from engine.settings.tables import Settings

_OF_A_STEP = ("train.batch_size", "method.num_generations")


def check_sizes(settings: Settings, keys: Collection[str] = LARGEST_SETTINGS) -> None:
    values = flatten(settings.to_document())
    for key, most in LARGEST_SETTINGS.items():
        if key in keys and values.get(key, 0) > most:
            raise InputError(f"{key}: {values[key]:,} is past the limit of {most:,}. Lower it.")
    prompts, copies = (values.get(key, 1) for key in _OF_A_STEP)
    if any(key in keys for key in _OF_A_STEP) and prompts * copies > MOST_COMPLETIONS_PER_STEP:
        raise InputError(
            f"{' × '.join(_OF_A_STEP)}: {prompts * copies:,} completions a step is past the limit of "
            f"{MOST_COMPLETIONS_PER_STEP:,}. Lower either."
        )
