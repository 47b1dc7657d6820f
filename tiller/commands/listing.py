"""Commands that list the sessions and the presets."""

import json
from datetime import datetime
from itertools import groupby
from typing import Any

from presets import all_presets, by_purpose
from sessions.compare.summary import Summary, summarise
from sessions.formatting.wording import describe_size
from sessions.store.home import all_sessions, clear_leftovers
from tiller.commands.options import AsJson
from tiller.output.tables import print_table


def list_sessions(as_json: AsJson = False) -> None:
    """List sessions, latest first, with their state, best and last held-out score, date, size and note."""
    clear_leftovers()
    summaries = list(map(summarise, all_sessions()))
    if as_json:
        for summary in summaries:
            print(json.dumps(_as_json(summary)))
    elif summaries:
        print_table(
            [["NAME", "STATE", "STEP", "METHOD", "SCORE", "DATE", "SIZE", "NOTE", "WHY"], *map(_cells, summaries)]
        )
    else:
        print("There are no sessions yet. Start one with `tiller run addition`.")


def list_presets(as_json: AsJson = False) -> None:
    """List the presets by purpose, each with what it shows and what it downloads."""
    if as_json:
        for preset in all_presets():
            about = {key: getattr(preset, key) for key in ("name", "description", "purpose", "download")}
            print(json.dumps(about | {"path": str(preset.path)}))
        return
    for purpose, presets in groupby(by_purpose(all_presets()), lambda preset: preset.purpose):
        print(purpose)
        print_table([[f"  {preset.name}", preset.download, preset.summary] for preset in presets])


def _as_json(summary: Summary) -> dict[str, Any]:
    session, best, last = summary.session, summary.best, summary.last
    origin = None if summary.error else session.fork_point
    return {
        "name": session.name,
        "folder": str(session.folder),
        "parent": str(origin[0].folder) if origin else None,
        "forked_at": origin[1] if origin else None,
        "state": "unreadable" if summary.error else summary.status.state.value,
        "reason": summary.error or summary.status.reason,
        **{key: getattr(summary, key) for key in ("step", "steps", "method", "model", "note", "size")},
        "live": summary.is_live,
        "score": best.value if best else None,
        "score_name": summary.held_out.figure if last else None,
        "score_step": best.step if best else None,
        "last_score": last.value if last else None,
        "last_score_step": last.step if last else None,
        "date": datetime.fromtimestamp(summary.modified).astimezone().isoformat(timespec="seconds"),
    }


def _cells(summary: Summary) -> list[str]:
    row = _as_json(summary)
    origin = None if summary.error else summary.session.fork_point
    return [
        row["name"],
        row["state"],
        f"{summary.step}/{summary.steps}",
        summary.method,
        f"{summary.held_out.figure} {summary.best_and_last('.3g')}" if summary.last else "",
        row["date"][:16].replace("T", " "),
        describe_size(summary.size),
        summary.note,
        f"{row['reason']} {f'(forked from {origin[0].name} at step {origin[1]})' if origin else ''}".strip(),
    ]
