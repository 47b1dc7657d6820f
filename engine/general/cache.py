"""Results that are slow to work out, kept in the home under all that they depend on."""

import hashlib
import json
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from typing import Any

from engine.host.home import private_folder
from engine.host.partials import partial_of

FOLDER = "general"


def digest(key: object) -> str:
    return hashlib.sha256(json.dumps([key, _versions()], sort_keys=True).encode()).hexdigest()[:32]


def cached(key: object, compute: Callable[[], object]) -> Any:
    """As JSON holds it, whether it is new or not. A cache that is damaged or cannot be written costs only time."""
    name = f"{digest(key)}.json"
    with suppress(OSError, ValueError):
        return json.loads((private_folder(FOLDER) / name).read_bytes())
    text = json.dumps(compute())
    with suppress(OSError), partial_of(path := private_folder(FOLDER) / name) as partial:
        partial.write_text(text)
        partial.replace(path)
    return json.loads(text)


@cache
def _versions() -> list[str]:
    return [version(name) for name in ("mlx-tiller", "mlx", "mlx-lm", "mlx-vlm")]
