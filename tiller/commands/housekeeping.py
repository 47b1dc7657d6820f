"""Commands that list, name, annotate, remove, pause and stop runs."""

import json
from datetime import datetime
from itertools import groupby
from typing import Annotated, Any

from typer import Argument

from engine.core.errors import InputError, TillerError
from presets import all_presets, by_purpose
from sessions.compare.summary import Summary, size_of, summarise
from sessions.editing import pruning
from sessions.editing.earlier_runs import origin_of
from sessions.editing.housekeeping import check_not_live, dependants_of, remove_run, rename_run, set_note
from sessions.formatting.wording import describe_size, one_line, printable
from sessions.link.attaching import steer
from sessions.link.messages import Pause, Stop
from sessions.store.home import all_sessions, clear_leftovers, command_on, find_run, live_sessions
from sessions.store.sweep import Run as StoredRun
from tiller.commands.options import AsJson, Confirmed, Run
from tiller.output.printing import agrees, print_table

LiveRun = Annotated[str | None, Argument(metavar="[RUN]", help="Default: the one run that is live.")]


def list_sessions(as_json: AsJson = False) -> None:
    """List sessions, latest first, with their state, best and last held-out score, date, size and note."""
    clear_leftovers()
    summaries = list(map(summarise, all_sessions()))
    if as_json:
        for summary in summaries:
            print(json.dumps(_as_json(summary)))
    elif summaries:
        headings = ["NAME", "STATE", "STEP", "METHOD", "SCORE", "DATE", "SIZE", "NOTE", "WHY"]
        print_table([headings, *map(_cells, summaries)])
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
    origin, start = (None, None) if summary.error else (session.fork_point, origin_of(session))
    return {
        "name": session.name,
        "folder": str(session.folder),
        "parent": str(origin[0].folder) if origin else None,
        "forked_at": origin[1] if origin else None,
        "started_from": {"name": start.name, "step": start.step} if start else None,
        "state": "unreadable" if summary.error else summary.status.state.value,
        "reason": summary.error or summary.status.reason,
        **{key: getattr(summary, key) for key in ("step", "steps", "method", "model", "note", "size")},
        "live": summary.is_live,
        "score": best.value if best else None,
        "score_name": summary.held_out.figure if last else None,
        "score_step": best.step if best else None,
        "last_score": last.value if last else None,
        "last_score_interval": last.interval if last else None,
        "last_score_step": last.step if last else None,
        "date": datetime.fromtimestamp(summary.modified).astimezone().isoformat(timespec="seconds"),
    }


def _cells(summary: Summary) -> list[str]:
    row = _as_json(summary)
    lineage = "(started from {name} at step {step})".format(**row["started_from"]) if row["started_from"] else ""
    if not summary.error and (origin := summary.session.fork_point):
        lineage = f"(forked from {origin[0].name} at step {origin[1]})"
    return [
        row["name"],
        row["state"],
        f"{summary.step}/{summary.steps}",
        summary.method,
        f"{summary.held_out.figure} {summary.best_and_last('.3g')} {summary.last_interval}" if summary.last else "",
        row["date"][:16].replace("T", " "),
        describe_size(summary.size),
        summary.note,
        f"{row['reason']} {lineage}".strip(),
    ]


def rename(name: Run, new_name: Annotated[str, Argument(metavar="NAME")]) -> None:
    """Give a session or a sweep another name. Its forks still know it as their parent."""
    run = find_run(name, may_be_emptied=True)
    dependants, renamed = dependants_of(run), rename_run(run, new_name)
    print(one_line(f"{run.name} is now {renamed.name}."))
    for session, key in dependants:
        command = command_on(session, "resume", "--set", f"{key}={renamed.folder}")
        print(one_line(f"{session.name} loads {key} from the old folder. To go on with it: {command}"))


def note(
    name: Run, text: Annotated[str | None, Argument(help="'' removes the note. Left out, it is printed.")] = None
) -> None:
    """Write a note on a run, for `tiller list` and the home screen."""
    run = find_run(name, may_be_emptied=True)
    if text is None:
        print(printable(run.note))
    else:
        set_note(run, text)


def remove(
    names: Annotated[list[str], Argument(metavar="RUN...", help="Sessions, or sweeps.")],
    is_confirmed: Confirmed = False,
) -> None:
    """Delete runs, with their checkpoints and rollouts. Their forks are not harmed."""
    found = {run.folder: run for run in (find_run(name, may_be_emptied=True) for name in names)}
    runs = [run for folder, run in found.items() if folder.parent not in found]
    for run in runs:
        check_not_live(run, "remove")
    for run in runs:
        print(one_line(f"{run.name}: {describe_size(size_of(run.folder))} in {run.folder}"))
        for session, key in dependants_of(run):
            print(one_line(f"  {session.name} loads {key} from it, and could not go on."))
    if not (is_confirmed or agrees("Delete for good?")):
        raise TillerError("Nothing was removed. Answer y, or add --yes.")
    for run in runs:
        remove_run(run)
        print(one_line(f"Removed {run.name}."))


def prune(
    names: Annotated[list[str] | None, Argument(metavar="[RUN]...", help="Sessions, or sweeps. Default: all.")] = None,
    is_confirmed: Confirmed = False,
) -> None:
    """Drop all checkpoints but the last and the best, and the caches that no session uses. It asks first."""
    plan = pruning.plan_pruning(names or [])
    for run in plan.runs:
        if run.reason or run.dropped:
            print(one_line(_described_pruning(run)))
    for folder, paths in groupby(plan.caches, lambda path: path.parent):
        print(one_line(f"{folder}: {describe_size(pruning.bytes_freed(list(paths)))} that no session uses"))
    if not (plan.caches or any(run.dropped for run in plan.runs)):
        print("There is nothing to drop.")
        return
    print(f"That frees {describe_size(plan.freed)}.")
    if not (is_confirmed or agrees("Drop them for good?")):
        raise TillerError("Nothing was dropped. Answer y, or add --yes.")
    done = pruning.prune(plan)
    for planned, run in zip(plan.runs, done.runs, strict=True):
        if run.reason and not planned.reason:
            print(one_line(_described_pruning(run)))
    print(f"Checkpoints dropped: {sum(len(run.dropped) for run in done.runs)}. Freed {describe_size(done.freed)}.")


def _described_pruning(run: pruning.RunPlan) -> str:
    if run.reason:
        return f"{run.session.name} is left as it is: {run.reason.rstrip('.')}."
    kept = ", ".join(f"{step} ({why})" for step, why in run.kept.items())
    return f"{run.session.name}: drops steps {', '.join(map(str, run.dropped))}, and keeps {kept}"


def pause(name: LiveRun = None) -> None:
    """Pause a run that is going in another process. It saves, and keeps its model loaded."""
    session = steer(run := _live(name), Pause())
    place = f"{session.status().state} at step {session.steps_done}"
    print(one_line(f"{session.name} is {place}. Go on with: {command_on(run, 'resume')}"))


def stop(name: LiveRun = None) -> None:
    """Save and stop a run that is going in another process, and with it the rest of its sweep or queue."""
    session = steer(run := _live(name), Stop("stopped by `tiller stop`"))
    print(one_line(f"{session.name} is saved at step {session.steps_done}. Go on with: {command_on(run, 'resume')}"))


def _live(name: str | None) -> StoredRun:
    if name is not None:
        return find_run(name)
    if len(live := live_sessions()) != 1:
        names = ", ".join(session.name for session in live)
        raise InputError(f"Several runs are live: {names}. Name one." if live else "No run is live.")
    return live[0]
