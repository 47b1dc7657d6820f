"""A run's report as plain data, for the command line, the API and the app. The run may be training meanwhile."""

from contextlib import nullcontext
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from engine.core.control import Control
from engine.core.errors import InputError, rewards_as_input
from engine.core.events import Notice
from engine.core.records import Metrics
from engine.general.own_prompts import read_prompts
from engine.host.secrets import without_secrets
from sessions.editing.inputs import changed_inputs, check_models
from sessions.report.held_out import held_out_answers
from sessions.report.page import as_page, new_page, with_names_for_paths
from sessions.report.sections import sections_of
from sessions.report.trust import trust_in_reward
from sessions.results.evaluating import Trial
from sessions.results.general import check_general
from sessions.store.home import command_on
from sessions.store.scores import Step, best_step, chosen_step, held_out_scores
from sessions.store.session import Session


def build_report(
    session: Session,
    control: Control,
    step: Step = None,
    trial: Trial | None = None,
    prompts: Path | None = None,
    target: Path | None = None,
) -> Metrics:
    """`trial` gives other rows, samples or settings, `prompts` the user's own, and `target` gets the page."""
    if not (method := session.settings.method).needs.model:
        raise InputError(
            f"A report is of a language model, and {method.name} trains none. Try: {command_on(session, 'eval')}"
        )
    # The file is made first, so that a bad place for it does not show only after the long work.
    with new_page(target) if target else nullcontext() as file, rewards_as_input():
        report = _answers(session, chosen_step(session, step), trial or Trial(), prompts, control)
        if file:
            file.write(as_page(report, session))
    return report


def _answers(session: Session, asked: int | None, trial: Trial, prompts: Path | None, control: Control) -> Metrics:
    from engine.data.dataset import load_dataset

    if (step := session.checkpoints.require(asked)) == 0:
        raise InputError(f"At step 0 {session.name} has learned nothing, so there is nothing to report.")
    if trial.samples:
        trial.settings(session)  # It refuses a number of samples that the run cannot draw.
    own_prompts, settings = read_prompts(prompts) if prompts else [], replace(trial, samples=None).settings(session)
    check_models(session)
    dataset = load_dataset(settings.pinned_data, control, settings.method, settings.partition)
    if not trial.data and (changes := changed_inputs(session, {"data.source": dataset.fingerprints})):
        control.emit(Notice(changes))
    is_best = asked is not None and step == best_step(session)
    has_own_rows = not trial.data or any(
        row.get("prompts") == dataset.held_out.digest for row in session.evaluations.at(step)
    )
    gain, division = held_out_answers(session, step, settings, dataset, trial.samples, control)
    report = {
        "run": session.name,
        "step": step,
        "steps": session.settings.train.steps,
        "method": settings.method.name,
        "data": trial.data and Path(trial.data).name,
        "changes": with_names_for_paths(trial.changes),
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "gain": gain | {"chosen_among": len(held_out_scores(session).points) if is_best and has_own_rows else None},
        "division": division,
        "general": check_general(session, control, step, own_prompts),
        "reward": trust_in_reward(session, step, gain, control),
    }
    for key, section in sections_of(report).items():
        report[key] = {"answer": section.answer} | report[key]
    return without_secrets(report)
