"""Commands that find out what is wrong: before a run, in its figures, and in its rewards."""

import json
import sys
import textwrap
from pathlib import Path
from typing import Annotated

import typer

from engine.core.errors import InputError
from engine.settings.keys import parse_assignments
from engine.settings.loading import anchor_changes, load_settings
from presets import find_toml, with_bundled_paths
from sessions.analysis.check_wording import describe_check
from sessions.analysis.query_words import parse_steps
from sessions.analysis.rescoring import Change, Rescored, describe_rescoring, rescore
from sessions.analysis.reward_versions import difference, find_version, redefining, versions_of
from sessions.analysis.watching import Onsets
from sessions.analysis.wording import number, one_line, printable, question
from sessions.store.home import find_session
from sessions.store.revisions import Edit
from tiller.commands.options import AsJson, Assignments, Run, Steps
from tiller.commands.reading import print_table
from tiller.output.printing import Printer

_CHANGES_PRINTED = 3


def check(
    source: Annotated[str, typer.Argument(metavar="PRESET_OR_TOML")],
    assignments: Assignments = None,
    as_json: AsJson = False,
) -> None:
    """Show what would be trained on, and how much memory it needs, without training."""
    settings = with_bundled_paths(load_settings(find_toml(source), parse_assignments(assignments or [])))
    from engine.checking.report import check as checked  # Loads MLX.

    report = checked(settings, Printer(sys.stderr))
    if as_json:
        print(json.dumps(report))
        return
    print(one_line(f"{report['method']} on {report['subject']}"))
    for heading, lines in describe_check(report).items():
        print(f"\n{heading}")
        for line in lines:
            print(textwrap.indent(line.text, "! " if line.is_warning else "  "))


def diagnose(name: Run, as_json: AsJson = False) -> None:
    """List what has gone wrong in a run, with the evidence and a next step."""
    session, onsets = find_session(name), Onsets()
    session.status()  # Refuses a format that this version cannot read.
    begun = onsets.replay(session)
    last = {finding.name: step for step, finding in begun}
    lasting = {finding.name for finding in onsets.watch.findings()}
    for step, finding in begun:
        problem, evidence, advice = finding.sentences()
        lasts = finding.name in lasting and last[finding.name] == step
        if as_json:
            said = {"problem": problem, "evidence": evidence, "advice": advice}
            print(json.dumps({"name": finding.name, "step": step, "lasts": lasts} | said))
        else:
            print(
                printable(f"From step {step}{'' if lasts else ', but no longer'}: {problem}\n  {evidence}\n  {advice}")
            )
    if not (begun or as_json):
        print("Nothing looks wrong.")


def rescore_run(
    name: Run,
    file: Annotated[
        Path | None, typer.Option("--rewards", metavar="FILE", help="New definitions of the run's reward functions.")
    ] = None,
    version: Annotated[
        int | None, typer.Option("--reward-version", metavar="N", help="Start from an earlier one.")
    ] = None,
    assignments: Assignments = None,
    steps: Steps = None,
    as_json: AsJson = False,
) -> None:
    """Show how other rewards would rank the stored groups. The run does not change."""
    session = find_session(name)
    edit = Edit() if version is None else find_version(session, version).restoring()
    edit |= Edit(redefining(session, file) if file else {})
    edit |= Edit(anchor_changes(parse_assignments(assignments or []), session.folder))
    first, last = parse_steps(steps or "-")
    wanted, result = (
        range(max(1, first or 1), min(session.steps_done, session.steps_done if last is None else last) + 1),
        Rescored(),
    )
    for result in rescore(session, edit, wanted, Printer(sys.stderr)):  # noqa: B007 (the last is the whole)
        pass
    if as_json:
        counts = {key: value for key, value in vars(result).items() if isinstance(value, int)}
        curve = [{"step": step, "old": old, "new": new} for step, (old, new) in result.means.items()]
        print(json.dumps(counts | {"steps": curve, "largest": list(map(_as_json, result.largest))}))
        return
    print("\n".join(describe_rescoring(result)))
    for change in result.largest[:_CHANGES_PRINTED]:
        answer = "" if change.old.answer is None else f"  answer: {change.old.answer}"
        print(
            "\n" + one_line(f"step {change.old.step} group {change.old.group}  {question(change.old.prompt)}{answer}")
        )
        pairs = zip(change.old.rollouts, change.new.rollouts, strict=True)
        print_table(
            [
                ["  OLD", "NEW", ""],
                *([f"  {number(old.reward)}", number(new.reward), old.completion[:200]] for old, new in pairs),
            ]
        )


def list_rewards(
    name: Run,
    against: Annotated[int | None, typer.Option("--diff", metavar="N", help="How the latest differs from it.")] = None,
    as_json: AsJson = False,
) -> None:
    """List the versions of a run's rewards."""
    session = find_session(name)
    if not session.settings.method.needs.rewards:
        raise InputError(f"{session.name} is a run of {session.settings.method.name}, which has no rewards.")
    versions = versions_of(session)
    if against is not None:
        lines = difference(find_version(session, against), versions[-1])
        print(json.dumps({"diff": lines}) if as_json else printable("\n".join(lines) or "They are the same."))
    elif as_json:
        for each in versions:
            print(
                json.dumps(
                    {
                        "version": each.number,
                        "first_step": each.first_step,
                        "weights": dict(each.settings.reward_weights),
                    }
                )
            )
    else:
        print_table([[f"v{each.number}", f"from step {each.first_step}", each.weights] for each in versions])


def _as_json(change: Change) -> dict[str, object]:
    pairs = zip(change.old.rollouts, change.new.rollouts, strict=True)
    rollouts = [{"completion": old.completion, "old": old.reward, "new": new.reward} for old, new in pairs]
    return {"step": change.old.step, "group": change.old.group, "prompt": change.old.prompt, "rollouts": rollouts}
