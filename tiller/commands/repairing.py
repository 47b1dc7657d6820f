"""Commands that find out what is wrong: before a run, in its figures, and in its rewards."""

import json
import sys
import textwrap
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from engine.core.errors import InputError
from engine.settings.keys import parse_assignments
from engine.settings.loading import anchor_changes
from presets import find_toml
from sessions.diagnoses.watching import Onsets
from sessions.editing.earlier_runs import load_run_settings
from sessions.editing.outside_edits import hand_edits
from sessions.editing.pins import check_pins
from sessions.formatting.check_wording import Line, describe_check
from sessions.formatting.transcripts import in_one_line
from sessions.formatting.wording import number, one_line, printable, question
from sessions.results.checking import check_settings
from sessions.rollouts.query_words import parse_steps
from sessions.rollouts.rescoring import Change, Rescored, describe_rescoring, pin_lines, rescore, rewards_after
from sessions.rollouts.reward_versions import difference, edit_to_version, find_version, redefining, versions_of
from sessions.store.home import find_session
from sessions.store.map_code import with_map_in
from sessions.store.revisions import Edit, with_reward_folder
from sessions.store.reward_code import as_folder
from sessions.store.session import Session
from tiller.commands.options import AsJson, Assignments, Run, Steps
from tiller.output.printing import Printer
from tiller.output.tables import print_table

_CHANGES_PRINTED = 3


def check(
    source: Annotated[str, typer.Argument(metavar="PRESET_OR_TOML_OR_RUN")],
    assignments: Assignments = None,
    as_json: AsJson = False,
    pinned_in: Annotated[
        str | None, typer.Option("--pins", metavar="RUN", help="Check that run's pins. Default: a session's own.")
    ] = None,
    samples: Annotated[
        list[str] | None,
        typer.Option("--completion", metavar="TEXT", help="One to score for the first row. Repeatable."),
    ] = None,
) -> None:
    """Show what would be trained on, the memory it needs and whether a run's pins hold, without training."""
    changes, printer = parse_assignments(assignments or []), Printer(sys.stderr)
    toml = _toml_of(source)
    session = Session(toml.parent) if toml.name == "session.toml" else None
    session = session if session and session.journal.path.is_file() else None
    if session:  # As it would resume.
        settings, code = rewards_after(session, hand_edits(session) | Edit(anchor_changes(changes, session.folder)))
    else:
        settings, code = load_run_settings(toml, changes), {}
    settings = session.with_verdicts(settings) if session else settings
    owner = find_session(pinned_in) if pinned_in else session
    verdicts = check_pins(owner, settings, code, printer) if owner else []
    with as_folder(code) as folder:
        settings = with_reward_folder(with_map_in(settings, toml.parent.resolve()), folder)
        report = check_settings(settings, printer, samples or ())
    if as_json:
        print(json.dumps(report | ({"pins": [verdict.to_json() for verdict in verdicts]} if owner else {})))
    else:
        print(one_line(f"{report['method']} on {report['subject']}"))
        pins = [Line(text, not all(each.holds for each in verdicts)) for text in pin_lines(verdicts)]
        for heading, lines in (describe_check(report) | ({"Pins": pins} if pins else {})).items():
            print(f"\n{heading}")
            for line in lines:
                print(textwrap.indent(line.text, "! " if line.is_warning else "  "))
    if not all(verdict.holds for verdict in verdicts):
        raise typer.Exit(1)


def _toml_of(source: str) -> Path:
    try:
        return find_toml(source)
    except InputError:
        with suppress(InputError):
            return find_session(source).toml_path
        raise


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
        few = " Most diagnoses need five steps under the same rewards." * (not onsets.watch.has_enough_steps)
        print(f"Nothing looks wrong.{few}")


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
    edit = edit_to_version(session, version)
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
        print(
            json.dumps(
                counts
                | {
                    "diverged": result.diverged,
                    "steps": curve,
                    "largest": list(map(_as_json, result.largest)),
                    "pins": [each.to_json() for each in result.pins],
                }
            )
        )
        return
    print("\n".join([*describe_rescoring(result), *pin_lines(result.pins)]))
    for change in result.largest[:_CHANGES_PRINTED]:
        answer = "" if change.old.answer is None else f"  answer: {change.old.answer}"
        print(
            "\n" + one_line(f"step {change.old.step} group {change.old.group}  {question(change.old.prompt)}{answer}")
        )
        pairs = zip(change.old.rollouts, change.new.rollouts, strict=True)
        print_table(
            [
                ["  OLD", "NEW", ""],
                *(
                    [f"  {number(old.counted_reward)}", number(new.counted_reward), in_one_line(old, 200)]
                    for old, new in pairs
                ),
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
    rollouts = [
        {"completion": old.completion, "old": old.counted_reward, "new": new.counted_reward}
        | ({"turns": old.turns} if old.turns else {})
        for old, new in pairs
    ]
    return {"step": change.old.step, "group": change.old.group, "prompt": change.old.prompt, "rollouts": rollouts}
