"""What `tiller doctor --speed` has found on this machine, and which of it bears on a run."""

import math
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median_high

from pydantic import PositiveInt, TypeAdapter

from engine.core.control import Control
from engine.core.errors import InputError
from engine.core.events import Notice
from engine.core.text_files import read_text
from engine.data.holdout import Selection
from engine.host.device import device_name
from engine.host.home import home
from engine.host.partials import partial_of
from engine.models.policy import Policy
from engine.tokens.tasks import Task, TaskEncoder

_ROWS_MEASURED = 5
# Runs are alike if no size of one is more than this many times the other's.
_REACH = 4


@dataclass(frozen=True)
class RunShape:
    """What the worth of a fast path depends on. `number_bytes` is the size of the type that the model computes in."""

    device: str
    library: str
    samples: bool
    has_episodes: bool
    number_bytes: PositiveInt
    hidden_size: PositiveInt
    rows: PositiveInt
    prompt_tokens: PositiveInt
    completion_tokens: PositiveInt

    def ratio_to(self, other: "RunShape") -> float:
        """Of the size in which they differ most. It is infinite between runs of different kinds."""
        both = self, other
        kinds = {(each.device, each.library, each.samples, each.has_episodes, each.number_bytes) for each in both}
        sizes = [(each.hidden_size, each.rows, each.prompt_tokens, each.completion_tokens) for each in both]
        return max(max(pair) / min(pair) for pair in zip(*sizes, strict=True)) if len(kinds) == 1 else math.inf


@dataclass(frozen=True)
class Timing:
    """`is_quicker` has only the paths that made a clear difference."""

    shape: RunShape
    is_quicker: dict[str, bool]


_STORED = TypeAdapter(list[Timing])


def timings_file() -> Path:
    return home() / "timings.json"


def shape_of(policy: Policy, rows: Selection) -> RunShape:
    settings, costs, sampling = policy.settings, policy.budget.costs, policy.settings.method.sampling
    encoder, tasks = TaskEncoder(policy.chat, policy.config, settings), list[Task]()
    for index in rows.indices[:: math.ceil(len(rows.indices) / _ROWS_MEASURED)]:
        with suppress(InputError):  # The step that draws a bad row tells of it.
            tasks += filter(None, [encoder.encode(rows.examples, index, (), to_sample=sampling is not None)])
    replies = [len(sequence.reply) for task in tasks for sequence in task.given]
    return RunShape(
        device=device_name(),
        library=policy.backend.library,
        samples=sampling is not None,
        has_episodes=settings.environment is not None,
        number_bytes=int(costs.number),
        hidden_size=costs.hidden,
        rows=settings.train.batch_size * (sampling.copies if sampling else 1),
        prompt_tokens=median_high([len(task.prompt) for task in tasks] or [1]),
        completion_tokens=sampling.max_length if sampling else median_high(replies or [1]),
    )


def found_for(policy: Policy, rows: Selection, control: Control) -> dict[str, bool]:
    """The verdicts of the most similar run that has been timed, or the latest of several."""
    if not (timings := _read(control)):
        return {}
    shape = shape_of(policy, rows)
    nearest = min(reversed(timings), key=lambda timing: timing.shape.ratio_to(shape))
    if (ratio := nearest.shape.ratio_to(shape)) <= _REACH:
        return nearest.is_quicker
    # A longer prompt leaves more to share, so what paid then still pays. What did not pay then may do so now.
    is_longer = ratio < math.inf and shape.prompt_tokens >= nearest.shape.prompt_tokens
    return {name: True for name, is_quicker in nearest.is_quicker.items() if is_quicker and is_longer}


def keep(timing: Timing, control: Control) -> None:
    others = [each for each in _read(control) if each.shape != timing.shape]
    (path := timings_file()).parent.mkdir(parents=True, exist_ok=True)
    with partial_of(path) as partial:
        partial.write_bytes(_STORED.dump_json([*others, timing], indent=2))
        partial.replace(path)


def _read(control: Control) -> list[Timing]:
    if not (path := timings_file()).is_file():
        return []
    try:
        return _STORED.validate_json(read_text(path))
    except (OSError, ValueError, InputError):
        control.emit(Notice(f"{path} cannot be read, so it is not used. `tiller doctor --speed` writes it anew."))
        return []
