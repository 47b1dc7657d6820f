"""What a run would train on, before it does."""

from collections.abc import Sequence

from engine.core.control import Control
from engine.core.records import Metrics
from engine.settings import Settings
from presets import with_bundled_paths


def check_settings(settings: Settings, control: Control, samples: Sequence[str] = ()) -> Metrics:
    """`samples` are completions of the user's own, to score for the first row."""
    from engine.checking.report import check  # Loads MLX.

    return check(with_bundled_paths(settings), control, samples)
