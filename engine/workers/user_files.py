"""Imports a user's file in a child process, calls its functions, and says what went wrong in it."""

import inspect
import math
import random
import shlex
import sys
import traceback
from collections.abc import Callable, Mapping
from functools import cache
from importlib import import_module
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_loader
from inspect import Parameter
from pathlib import Path
from types import ModuleType
from typing import Any

from engine.core.control import Control
from engine.core.events import Printed
from engine.host.secrets import keep_secrets_held_by, keep_secrets_read_by, without_secrets

# Importing a large package takes longer than any sensible limit on one call.
LEAST_SECONDS_TO_LOAD = 60.0
# Of what was printed, with each rollout.
MOST_KEPT = 2000
NAMED = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
_OWN_PACKAGES = ("engine", "sessions", "presets", "tui")
# All that `import tiller` needs of them.
_PUBLIC_MODULES = ("engine.core.errors", "engine.rewards.built_in", "engine.rewards.ocr_metrics")
_LONGEST_ERROR, _MOST_PRINTED = 2000, 1 << 16


class Unusable(Exception):
    """The user's code ran, but broke the contract."""


@cache
def load(path: Path) -> ModuleType:
    """Once. One of several files may have imported another already."""
    if (known := sys.modules.get(path.stem)) and getattr(known, "__file__", None) == str(path):
        return known
    taken = [name for name in _OWN_PACKAGES if any((path.parent / each).exists() for each in (name, f"{name}.py"))]
    if taken and str(path.parent) not in sys.path:
        # The user's module has the name of one of Tiller's, which gives way.
        for name in _PUBLIC_MODULES:
            import_module(name)
        for name in [name for name in sys.modules if name.partition(".")[0] in taken and name not in _PUBLIC_MODULES]:
            del sys.modules[name]
    keep_secrets_read_by(source := path.read_text(errors="replace"))
    sys.path.insert(0, str(path.parent))
    # Its own name lets worker processes import it, unless that would displace a module such as `math`.
    name = "tiller_user_rewards" if path.stem in sys.stdlib_module_names else path.stem
    loader = SourceFileLoader(name, str(path))
    spec = spec_from_loader(loader.name, loader)
    assert spec is not None
    sys.modules[loader.name] = module = module_from_spec(spec)
    try:
        loader.exec_module(module)
    finally:
        keep_secrets_held_by(vars(module), source)
    return module


def find(path: Path, name: str) -> Callable[..., Any]:
    module = load(path)
    function: Callable[..., Any] | None = getattr(module, name, None)
    if not callable(function):
        own = [key for key, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
        raise Unusable(f"the file defines no function '{name}' (it has: {', '.join(own) or 'none'})")
    return function


def bind_by_name(function: Callable[..., Any], offered: dict[str, Any], columns: list[str]) -> inspect.BoundArguments:
    """Each parameter gets the value of its name, and `**kwargs` all the others."""
    signature = inspect.signature(function)
    bound, rest = signature.bind_partial(), dict(offered)
    for name, parameter in signature.parameters.items():
        if parameter.kind is Parameter.VAR_KEYWORD:
            bound.arguments[name] = rest
        elif name in rest and parameter.kind in NAMED:
            bound.arguments[name] = rest.pop(name)
        elif parameter.default is Parameter.empty and parameter.kind in NAMED:
            raise Unusable(f"it asks for '{name}', but the data's columns are: {', '.join(columns)}")
    bound.apply_defaults()
    return bound


def as_score(value: Any, completion: object) -> float | None:
    if value is None:
        return None
    if isinstance(value, Mapping) and "score" in value:  # As verl's functions return it.
        return as_score(value["score"], completion)
    try:
        score = math.nan if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError):
        score = math.nan
    if not math.isfinite(score):
        advice = "Put the reward under 'score'" if isinstance(value, Mapping) else "Return a finite number or None"
        raise Unusable(f"it returned {brief(value)} for {brief(completion)}. {advice}")
    return score


def brief(value: object) -> str:
    return shortened(repr(value), 80)


def seed(value: int) -> None:
    """Code that draws random numbers then repeats itself when a step is repeated."""
    random.seed(value)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(value % 2**32)


def describe(error: BaseException, folder: Path, include: str = "`include`") -> str:
    """`folder` holds the user's code, and `include` is the setting that lists its data files."""
    if isinstance(error, Unusable):
        return shortened(str(error), _LONGEST_ERROR)
    if isinstance(error, SyntaxError) and error.filename:
        return f"SyntaxError: {error.msg} ({Path(error.filename).name}, line {error.lineno})"
    text = f"it called exit({error.code!r})" if isinstance(error, SystemExit) else f"{type(error).__name__}: {error}"
    text = shortened(text, _LONGEST_ERROR)
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if folder in Path(frame.filename).parents]
    if frames:
        text += f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})"
    if isinstance(error, ModuleNotFoundError):
        python = shlex.quote(sys.executable)
        text += f". Add its package to Tiller's environment: uv pip install --python {python} PACKAGE"
    if isinstance(error, FileNotFoundError):
        text += f". A data file beside the code goes in {include}, and is found from __file__"
    return text


def report_printed(name: str, printed: str, control: Control) -> None:
    if printed:
        control.emit(Printed(name, shortened(printed, _MOST_PRINTED, "\n[more was printed]")))


def shortened(text: str, most: int, mark: str = "…") -> str:
    """Secrets are hidden first, since the half of one that a cut leaves would not be recognised."""
    if len(text) <= most:
        return text
    return without_secrets(text)[:most] + mark
