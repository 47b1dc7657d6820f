"""Commands that find out what is wrong: before a run, in its figures, and in its rewards."""

import json
import textwrap
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from engine.core.control import Control
from engine.core.errors import InputError
from engine.settings.keys import parse_assignments
from engine.settings.loading import anchor_changes
from presets import find_toml
from sessions.diagnoses import explaining
from sessions.diagnoses.history import diagnosis_history
from sessions.editing.earlier_runs import load_before_its_start, load_run_settings
from sessions.editing.outside_edits import hand_edits
from sessions.editing.pins import check_pins
from sessions.formatting.transcripts import in_one_line
from sessions.formatting.wording import number, one_line, printable, question
from sessions.results.checking import Line, check_settings, describe_check
from sessions.results.learnability import HEADING, describe_sampled, sample_run
from sessions.rollouts.query_words import parse_rollout_id, parse_steps
from sessions.rollouts.rescoring import (
    STORED_TURNS,
    Rescored,
    describe_rescoring,
    pin_lines,
    rescore,
    rewards_after,
)
from sessions.rollouts.reward_versions import difference, edit_to_version, find_version, redefining, versions_of
from sessions.store.home import command_on, find_session
from sessions.store.map_code import with_map_in
from sessions.store.pins import Pin, Pinned, add_pin, remove_pin
from sessions.store.revisions import Edit, with_reward_folder
from sessions.store.reward_code import as_folder
from sessions.store.session import Session
from tiller.commands.options import AsJson, Assignments, Run, Steps
from tiller.output.printing import Printer, column_chart, describe_group, print_table

_CHANGES_PRINTED = 3
_LONGEST_TEXT = 200


def check(
    source: Annotated[str, Argument(metavar="PRESET_OR_TOML_OR_RUN")],
    assignments: Assignments = None,
    as_json: AsJson = False,
    pinned_in: Annotated[
        str | None, Option("--pins", metavar="RUN", help="Check that run's pins. Default: a session's own.")
    ] = None,
    samples: Annotated[
        list[str] | None, Option("--completion", metavar="TEXT", help="One to score for the first row. Repeatable.")
    ] = None,
    sample: Annotated[
        bool, Option("--sample", help="Draw groups from the real model, and say whether the run can learn.")
    ] = False,
) -> None:
    """Show what would be trained on, the memory it needs and whether a run's pins hold, without training."""
    changes, printer = parse_assignments(assignments or []), Printer()
    toml = _toml_of(source)
    session = Session(toml.parent) if toml.name == "session.toml" else None
    session = session if session and session.journal.path.is_file() else None
    if session:  # As it would resume.
        settings, code = rewards_after(session, hand_edits(session) | Edit(anchor_changes(changes, session.folder)))
        settings = session.with_verdicts(settings)
    else:
        if unstarted := None if sample else load_before_its_start(toml, changes):
            printer.say("The run that model.adapter names has yet to finish, so this is checked without its adapter.")
        settings, code = unstarted or load_run_settings(toml, changes), {}
    owner = find_session(pinned_in) if pinned_in else session
    verdicts = check_pins(owner, settings, code, printer) if owner else []
    with as_folder(code) as folder:
        settings = with_reward_folder(with_map_in(settings, toml.parent.resolve()), folder)
        report = check_settings(settings, printer, samples or ())
        if sample:
            report["sampled"] = sample_run(settings, printer, source, changes, session)
    if as_json:
        print(json.dumps(report | ({"pins": [verdict.to_json() for verdict in verdicts]} if owner else {})))
    else:
        print(one_line(f"{report['method']} on {report['subject']}"))
        pins = [Line(text, not all(each.holds for each in verdicts)) for text in pin_lines(verdicts)]
        sampled = {HEADING: describe_sampled(report["sampled"])} if sample else {}
        for heading, lines in (describe_check(report) | ({"Pins": pins} if pins else {}) | sampled).items():
            print(f"\n{heading}")
            for line in lines:
                print(textwrap.indent(line.text, "! " if line.is_warning else "  "))
    if not all(verdict.holds for verdict in verdicts):
        raise Exit(1)


def _toml_of(source: str) -> Path:
    try:
        return find_toml(source)
    except InputError:
        with suppress(InputError):
            return find_session(source).toml_path
        raise


def diagnose(name: Run, as_json: AsJson = False) -> None:
    """List what has gone wrong in a run, with the evidence and a next step."""
    history, has_enough_steps = diagnosis_history(find_session(name))
    for each in history:
        if as_json:
            print(json.dumps(each.to_json()))
        else:
            since = f"From step {each.step}" if each.lasts else f"From step {each.step}, but no longer"
            print(printable(f"{since}: " + "\n  ".join(each.finding.sentences())))
    if not (history or as_json):
        few = "" if has_enough_steps else " Most diagnoses need five steps under the same rewards."
        print(f"Nothing looks wrong.{few}")


def rescore_run(
    name: Run,
    file: Annotated[
        Path | None, Option("--rewards", metavar="FILE", help="New definitions of the run's reward functions.")
    ] = None,
    version: Annotated[int | None, Option("--reward-version", metavar="N", help="Start from an earlier one.")] = None,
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
    wanted = range(max(1, first or 1), min(session.steps_done, session.steps_done if last is None else last) + 1)
    *_, result = Rescored(), *rescore(session, edit, wanted, Printer())  # The last is the whole.
    if as_json:
        print(json.dumps(result.to_json()))
        return
    print("\n".join([*describe_rescoring(result), *pin_lines(result.pins)]))
    if session.settings.environment:
        print(STORED_TURNS)
    for change in result.largest[:_CHANGES_PRINTED]:
        print(f"\n{describe_group(change.old)}")
        rows = [
            [f"  {number(old.counted_reward)}", number(new.counted_reward), in_one_line(old, _LONGEST_TEXT)]
            for old, new in zip(change.old.rollouts, change.new.rollouts, strict=True)
        ]
        print_table([["  OLD", "NEW", ""], *rows])


def list_rewards(
    name: Run,
    against: Annotated[int | None, Option("--diff", metavar="N", help="How the latest differs from it.")] = None,
    as_json: AsJson = False,
) -> None:
    """List the versions of a run's rewards."""
    session = find_session(name)
    if not (session.settings.method.needs.rewards or session.settings.rewards):
        raise InputError(f"{session.name} is a run of {session.settings.method.name}, which has no rewards.")
    versions = versions_of(session)
    if against is not None:
        lines = difference(find_version(session, against), versions[-1])
        print(json.dumps({"diff": lines}) if as_json else printable("\n".join(lines) or "They are the same."))
    elif as_json:
        for each in versions:
            weights = dict(each.settings.reward_weights)
            print(json.dumps({"version": each.number, "first_step": each.first_step, "weights": weights}))
    else:
        print_table([[f"v{each.number}", f"from step {each.first_step}", each.weights] for each in versions])


def pin(
    name: Run,
    better: Annotated[str, Argument(help="A completion's id in `tiller rollouts`, as in 12-0-3.")],
    worse: Annotated[str, Argument(help="The id of the one that it should beat.")],
    note: Annotated[str, Option(help="Why.")] = "",
) -> None:
    """Say that one completion should beat another. Every preview of the rewards then checks it."""
    session = find_session(name)
    place = add_pin(session, Pin(_pinned(session, better), _pinned(session, worse), note))
    print(one_line(f"That is pin {place}. Check it with: {command_on(session, 'pins')}"))


def list_pins(name: Run, as_json: AsJson = False) -> None:
    """List a run's pins, and whether each holds under its latest rewards."""
    session = find_session(name)
    verdicts = check_pins(session, session.settings, session.reward_code(), Printer())
    for verdict in verdicts:
        if as_json:
            print(json.dumps(verdict.to_json()))
            continue
        state = "holds" if verdict.holds else "DOES NOT HOLD"
        print(one_line(f"{verdict.number}  {state}  {verdict.pin.note}".strip()))
        for sign, side, reward in zip("+-", verdict.pin.sides, (verdict.better, verdict.worse), strict=True):
            texts = question(side.group.prompt)[-_LONGEST_TEXT:], in_one_line(side.rollout, _LONGEST_TEXT)
            print(one_line(f"  {sign} {number(reward):>7}  {side.id}  {texts[0]} → {texts[1]}"))
    if not as_json:
        print((pin_lines(verdicts) or ["There are no pins. Make one with `tiller pin RUN BETTER WORSE`."])[0])


def unpin(name: Run, place: Annotated[int, Argument(metavar="N", help="Its number in `tiller pins`.")]) -> None:
    """Remove a pin."""
    remove_pin(find_session(name), place)


def _pinned(session: Session, rollout_id: str) -> Pinned:
    is_held_out, step, place, index = parse_rollout_id(rollout_id)
    for group in session.held_out_groups(step) if is_held_out else session.groups(step):
        if group.group == place and index < len(group.rollouts):
            return Pinned.of(group, index, is_held_out)
    raise InputError(f"{session.name} has no completion {rollout_id}. `tiller rollouts` shows their ids.")


def explain(
    name: Run,
    pattern: Annotated[str, Option("--regex", help="A regular expression for the behaviour.")] = "",
    typed: Annotated[
        str, Option("--search", metavar="QUERY", help="Words and filters, as in 'sorry tokens:>50'.")
    ] = "",
    as_json: AsJson = False,
) -> None:
    """Show when a behaviour spread, and which reward paid for it. With no pattern, find the phrases that grew most."""
    explanations = explaining.explain(find_session(name), typed, Control(), pattern)
    if as_json:
        print(json.dumps(explaining.explanations_as_json(explanations)))
        return
    if not explanations:
        print(explaining.SENTENCES["no_growth"])
        return
    first = explanations[0]
    if first.phrase:
        print_table(explaining.phrase_rows(explanations))
        print(f"\nThe share of completions with {explaining.phrase_label(first.phrase)}:")
    if first.example is not None:
        print("\n".join(column_chart(first.shares, first.onset.step if first.onset else None)))
    print("\n".join(explaining.describe_explanation(first)))
    if any(payment.groups for payment in first.payments):
        print()
        print_table(explaining.payment_rows(first))
