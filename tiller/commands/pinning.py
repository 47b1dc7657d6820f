"""Commands that pin one completion above another, and that check the pins."""

import json
import sys
from typing import Annotated

import typer

from engine.core.errors import InputError
from sessions.editing.pins import check_pins
from sessions.formatting.transcripts import in_one_line
from sessions.formatting.wording import number, one_line, question
from sessions.rollouts.query_words import parse_rollout_id
from sessions.rollouts.rescoring import pin_lines
from sessions.store.home import command_on, find_session
from sessions.store.pins import Pin, Pinned, add_pin, remove_pin
from sessions.store.session import Session
from tiller.commands.options import AsJson, Run
from tiller.output.printing import Printer

_LONGEST_TEXT = 200


def pin(
    name: Run,
    better: Annotated[str, typer.Argument(help="A completion's id in `tiller rollouts`, as in 12-0-3.")],
    worse: Annotated[str, typer.Argument(help="The id of the one that it should beat.")],
    note: Annotated[str, typer.Option("--note", help="Why.")] = "",
) -> None:
    """Say that one completion should beat another. Every preview of the rewards then checks it."""
    session = find_session(name)
    place = add_pin(session, Pin(_pinned(session, better), _pinned(session, worse), note))
    print(one_line(f"That is pin {place}. Check it with: {command_on(session, 'pins')}"))


def list_pins(name: Run, as_json: AsJson = False) -> None:
    """List a run's pins, and whether each holds under its latest rewards."""
    session = find_session(name)
    verdicts = check_pins(session, session.settings, session.reward_code(), Printer(sys.stderr))
    for verdict in verdicts:
        if as_json:
            print(json.dumps(verdict.to_json()))
            continue
        print(
            one_line(f"{verdict.number}  {'holds' if verdict.holds else 'DOES NOT HOLD'}  {verdict.pin.note}".strip())
        )
        for sign, side, reward in zip("+-", verdict.pin.sides, (verdict.better, verdict.worse), strict=True):
            texts = question(side.group.prompt)[-_LONGEST_TEXT:], in_one_line(side.rollout, _LONGEST_TEXT)
            print(one_line(f"  {sign} {number(reward):>7}  {side.id}  {texts[0]} → {texts[1]}"))
    if not as_json:
        print((pin_lines(verdicts) or ["There are no pins. Make one with `tiller pin RUN BETTER WORSE`."])[0])


def unpin(name: Run, place: Annotated[int, typer.Argument(metavar="N", help="Its number in `tiller pins`.")]) -> None:
    """Remove a pin."""
    remove_pin(find_session(name), place)


def _pinned(session: Session, rollout_id: str) -> Pinned:
    is_held_out, step, place, index = parse_rollout_id(rollout_id)
    for group in session.held_out_groups(step) if is_held_out else session.groups(step):
        if group.group == place and index < len(group.rollouts):
            return Pinned.of(group, index, is_held_out)
    raise InputError(f"{session.name} has no completion {rollout_id}. `tiller rollouts` shows their ids.")
