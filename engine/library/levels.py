"""A task's configuration at each level, with the options that the user has fixed."""

from dataclasses import asdict
from typing import Any, get_type_hints

from pydantic import TypeAdapter, ValidationError
from reasoning_gym.coaching.base_curriculum import DefaultCurriculumContext, RangeAttributeMode
from reasoning_gym.factory import CURRICULA, DATASETS

from engine.core.errors import InputError, nearest
from engine.library.catalogue import offers

Options = dict[str, Any]

_NOT_OPTIONS = {"seed": "Every run gets the same problems", "size": "Set data.problems"}


def default_options(name: str) -> Options:
    return {key: value for key, value in asdict(DATASETS[name][1]()).items() if key not in _NOT_OPTIONS}


def level_options(name: str, level: int) -> Options:
    """What the level changes. Each has ranges of its own, and the first reaches down to the defaults' easiest."""
    if name not in CURRICULA:
        return {}
    curriculum, defaults = CURRICULA[name](), default_options(name)
    curriculum.set_global_level(level)
    config = curriculum.generate_configuration(context=DefaultCurriculumContext(RangeAttributeMode.UPPER_BOUND))
    options = {}
    for each in curriculum.attributes.values():
        if lower := getattr(each, "lower_field_name", None):
            least = getattr(config, lower)
            options[lower] = least if level else min(least, defaults[lower])
        key = getattr(each, "upper_field_name", None) or each.field_name
        options[key] = getattr(config, key)
    return options | offers()[name].options


def configs(name: str, levels: list[int], options: Options) -> dict[int, Any]:
    """Of levels that the options make alike, only the first."""
    fixed, found = _checked(name, options), dict[int, Any]()
    for level in levels:
        config = DATASETS[name][1](**_within(level_options(name, level), fixed) | fixed)
        try:
            getattr(config, "validate", bool)()
        except (AssertionError, ValueError, TypeError) as error:
            raise InputError(f"data.options: at level {level} of {name}, {error or 'they are refused'}.") from error
        if config not in found.values():
            found[level] = config
    return found


def _checked(name: str, options: Options) -> Options:
    """As the types that the task declares."""
    known, kinds, checked = default_options(name), get_type_hints(DATASETS[name][1]), {}
    for key, value in options.items():
        if key in _NOT_OPTIONS:
            raise InputError(f"data.options.{key}: this is not an option. {_NOT_OPTIONS[key]}.")
        if key not in known:
            advice = f"The nearest is {nearest(key, known)}, of {', '.join(known)}" if known else "It has none"
            raise InputError(f"data.options.{key}: {name} has no such option. {advice}.")
        # Some declarations do not fit their own defaults, as `int` does not fit 0.2.
        kind = type(known[key]) if isinstance(known[key], str | tuple | float) else kinds[key]
        try:
            checked[key] = TypeAdapter(kind).validate_python(value)
        except ValidationError as error:
            cause = error.errors()[0]["msg"].removeprefix("Input ")
            raise InputError(f"data.options.{key}: {cause}, not {value!r}.") from error
    return checked


def _within(of_level: Options, fixed: Options) -> Options:
    """Where one end of a range is fixed, the level's other end gives way to it."""
    options = dict(of_level)
    for key, value in fixed.items():
        end, _, quantity = key.partition("_")
        if end == "max" and (lower := f"min_{quantity}") in options:
            options[lower] = min(options[lower], value)
        if end == "min" and (upper := f"max_{quantity}") in options:
            options[upper] = max(options[upper], value)
    return options
