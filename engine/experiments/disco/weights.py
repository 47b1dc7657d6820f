"""Finds the rule's published weights, and proves that they are those."""

import contextlib
import hashlib
import io
import os
from http.client import HTTPException
from pathlib import Path
from urllib.request import urlopen

import mlx.core as mx
import numpy as np

from engine.core.control import Control
from engine.core.errors import InputError
from engine.core.events import Notice, Progress
from engine.experiments.disco.agent import PREDICTIONS
from engine.experiments.disco.layers import Weights, truncated_normal
from engine.host.home import home
from engine.methods.disco import RANDOM_RULE

# © 2025 Google LLC, under CC-BY 4.0.
URL = (
    "https://raw.githubusercontent.com/google-deepmind/disco_rl/9059a29f7121d60948f25ef165e08e050e9399c8"
    "/disco_rl/update_rules/weights/disco_103.npz"
)
SHA256 = "dac840a15b81e8805326363458c33979626172618f620d9e6e170315388530aa"
VARIABLE = "TILLER_DISCO_WEIGHTS"
# The prefixes of the two encoders' weights.
TRAJECTORY, LIFETIME = "lstm", "lstm/~/meta_lstm/~unroll"

_ENCODER = {
    **{f"{name}/~/linear_0": (PREDICTIONS, 16) for name in ("mlp", "mlp_1")},
    **{f"{name}/~/linear_1": (16, 1) for name in ("mlp", "mlp_1")},
    **{"sequential/conv1_d": (1, 18, 16), "sequential/conv1_d_1": (1, 32, 2)},
}
SHAPES = {
    **{f"{encoder}/{name}": shape for encoder in (TRAJECTORY, LIFETIME) for name, shape in _ENCODER.items()},
    **{"lstm/lstm/linear": (283, 1024), "lstm/linear": (128, 256), "lstm/linear_1": (256, 1)},
    **{"lstm/linear_2": (256, PREDICTIONS), "lstm/linear_3": (256, PREDICTIONS)},
    **{"lstm/sequential_1/conv1_d": (1, 516, 16), "lstm/linear_4": (16, 1)},
    **{f"{LIFETIME}/mlp_2/~/linear_0": (29, 16), f"{LIFETIME}/lstm/linear": (144, 512)},
}
# Several times the real file, so that a wrong one is refused without being read to its end.
_MOST_BYTES = 16 << 20
_SECONDS_TO_WAIT = 20


def load_rule_weights(setting: str | None, seed: int, control: Control) -> Weights:
    if setting == RANDOM_RULE:
        control.emit(Notice("The rule's weights are random. This run is a control, and should learn nothing."))
        return random_weights(seed)
    source, named = ("method.weights", setting) if setting else (VARIABLE, os.environ.get(VARIABLE))
    content = _read(Path(named).expanduser(), source) if named else _downloaded(control)
    with np.load(io.BytesIO(content), allow_pickle=False) as stored:
        return {name: mx.array(stored[name]) for name in stored}


def random_weights(seed: int) -> Weights:
    weights = {}
    for name, shape in SHAPES.items():
        weights[f"{name}/w"] = truncated_normal(shape, shape[-2] ** -0.5, (seed, "rule", name))
        weights[f"{name}/b"] = mx.zeros(shape[-1])
    return weights


def _read(path: Path, source: str) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(_MOST_BYTES)
    except OSError as error:
        raise _not_to_be_had(f"{source}: {path} cannot be read: {error.strerror}") from error
    return _checked(content, f"{source}: {path}")


def _downloaded(control: Control) -> bytes:
    kept = home() / "downloads" / "disco_103.npz"
    if kept.is_file() and _is_published(content := kept.read_bytes()):
        return content
    control.emit(Progress("downloading the Disco103 weights"))
    try:
        with urlopen(URL, timeout=_SECONDS_TO_WAIT) as response:
            content = _checked(response.read(_MOST_BYTES), "method.weights: the download")
    except (OSError, HTTPException) as error:
        raise _not_to_be_had(f"method.weights: the Disco103 weights could not be downloaded ({error})") from error
    with contextlib.suppress(OSError):  # A copy that is missing or torn is only fetched again.
        kept.parent.mkdir(parents=True, exist_ok=True)
        kept.write_bytes(content)
    return content


def _is_published(content: bytes) -> bool:
    return hashlib.sha256(content).hexdigest() == SHA256


def _checked(content: bytes, name: str) -> bytes:
    if not _is_published(content):
        raise _not_to_be_had(f"{name} is not the published disco_103.npz, whose SHA-256 is {SHA256}")
    return content


def _not_to_be_had(problem: str) -> InputError:
    return InputError(f"{problem}. Get the file from {URL} and give its path as method.weights or {VARIABLE}.")
