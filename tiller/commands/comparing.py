"""`tiller compare`. It loads no model, and runs reward code only to put other versions' completions under it."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from engine.core.errors import InputError
from sessions.compare.comparison import HELD_OUT, PASS_AT_1, USAGE, Arm, compare, curve_names
from sessions.compare.comparison_table import caveat_lines, comparison_rows
from sessions.formatting.wording import one_line
from sessions.store.atomic import write_file
from sessions.store.home import find_run, find_session
from sessions.store.sweep import sessions_of
from tiller.commands.options import AsJson
from tiller.output.printing import Printer
from tiller.output.tables import print_table


def compare_runs(
    names: Annotated[list[str], typer.Argument(metavar="RUN...", help="Sessions, or sweeps.")],
    png: Annotated[Path | None, typer.Option("--png", metavar="FILE", help="Save the curves as a picture.")] = None,
    as_json: AsJson = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Let --png replace a picture.")] = False,
    under: Annotated[
        str | None,
        typer.Option("--under", metavar="RUN", help="Score all by its rewards. Default: the newest rewards."),
    ] = None,
) -> None:
    """Set runs side by side: the settings that differ, their figures, and their use of buckets."""
    owner = find_session(under) if under else None
    if owner and not owner.settings.method.scores_samples:
        raise InputError(f"--under {under}: {owner.settings.method.name} has no rewards to score completions with.")
    arms = compare((session for name in names for session in sessions_of(find_run(name))), owner, Printer(sys.stderr))
    if not arms:
        raise InputError(f"{', '.join(names)}: there are no sessions in it.")
    if png:
        _save_picture(arms, png, overwrite)
    if as_json:
        for arm in arms:
            print(json.dumps(_as_json(arm)))
    else:
        print_table([["", *(arm.label for arm in arms)], *comparison_rows(arms)])
        for line in caveat_lines(arms):
            print(line)


def _save_picture(arms: list[Arm], path: Path, overwrite: bool) -> None:
    from tiller.output.figure import comparison_png  # matplotlib is slow to import.

    if not any(arm.curves for arm in arms):
        raise InputError("--png: these runs have no steps yet, so there is nothing to draw.")
    if path.exists() and (path.is_dir() or path.suffix.lower() != ".png"):
        raise InputError(f"--png {path}: that exists, and is not a .png file. Choose another name.")
    if path.exists() and not overwrite:
        raise InputError(f"--png {path}: that file already exists. Choose another name, or add --overwrite.")
    try:
        write_file(path, comparison_png(arms))
    except OSError as error:
        raise InputError(f"--png {path}: it cannot be written: {error.strerror}.") from error
    print(one_line(f"Saved {path}."), file=sys.stderr)


def _as_json(arm: Arm) -> dict[str, Any]:
    def points(kind: str) -> dict[str, list[dict[str, Any]]]:
        return {
            name[1]: [vars(each) | {"mean": each.mean, "deviation": each.deviation} for each in arm.curves[name]]
            for name in curve_names([arm], kind)
        }

    return {
        "arm": arm.label,
        "runs": [str(session.folder) for session in arm.sessions],
        "names": [session.name for session in arm.sessions],
        "scored_by": arm.rewards or None,
        "success": arm.success or None,
        "caveats": arm.describe_caveats(),
        "seeds": [session.settings.seed for session in arm.sessions],
        "settings": arm.settings,
        "held_out": points(HELD_OUT),
        "pass_at_1": points(PASS_AT_1),
        "usage": {name[1]: arm.curves[name][-1].mean for name in curve_names([arm], USAGE)},
    }
