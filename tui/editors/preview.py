"""What an edit of the rewards would have made of the stored groups."""

from typing import Literal

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text
from textual.binding import Binding

from engine.core import records
from engine.methods.advantages import group_advantages
from sessions.formatting.transcripts import in_one_line
from sessions.formatting.wording import number, one_line, printable, question
from sessions.rollouts.rescoring import (
    STORED_TURNS,
    Change,
    Rescored,
    best_of,
    describe_rescoring,
    pin_lines,
    rescore,
    totals,
)
from sessions.store.revisions import Edit
from sessions.store.session import Session
from tui.widgets.jobs import Job
from tui.widgets.language import say
from tui.widgets.page import Page

Verdict = Literal["apply", "fork"]
_LONGEST_COMPLETION = 400


class EditPreview(Page[Verdict]):
    BINDINGS = [
        Binding("ctrl+s", "decide('apply')", "apply from here"),
        Binding("f", "decide('fork')", "fork with it"),
        Binding("right", "shift(1)", "next change", key_display="←→", priority=True),
        Binding("left", "shift(-1)", show=False, priority=True),
    ]

    def __init__(self, session: Session, edit: Edit) -> None:
        super().__init__()
        self._steps, self._change = session.steps_done, 0
        self._has_episodes = session.settings.environment is not None
        # The newest first, since a long run's figures appear as they come.
        self._job = Job[Rescored](self, lambda control: rescore(session, edit, range(self._steps, 0, -1), control))

    def action_decide(self, verdict: Verdict) -> None:
        if not self._job.error:
            self.dismiss(verdict)

    def action_shift(self, change: int) -> None:
        self._change += change
        self.catch_up()

    def situation(self) -> object:
        return [len(result.means) for result in self._job.items.copy()], self._job.is_done, self._change

    def draw(self) -> RenderableType:
        job, is_done = self._job, self._job.is_done
        result = job.items[0] if job.items else None
        self.frame.border_title = say("Preview of the edit")
        counts = {"done": len(result.means) if result else 0, "steps": self._steps}
        self.frame.border_subtitle = (
            say("all {done} steps", **counts) if is_done else say("{done} of {steps} steps…", **counts)
        )
        if job.error:
            return Text(printable(job.error), "bold red")
        if result is None:
            return Text(say("There are no stored groups yet.") if is_done else say("Trying it…"))
        pins = Text(
            "\n".join(pin_lines(result.pins, say)), "green" if all(each.holds for each in result.pins) else "bold red"
        )
        summary = Text("\n").join(filter(None, [Text("\n".join(describe_rescoring(result, say)), "bold"), pins]))
        if self._has_episodes:
            summary.append(f"\n{say(STORED_TURNS)}", "dim")
        if not (largest := result.largest):
            return Group(summary, Text(f"\n{say('No ranking changes.')}"))
        index = self._change % len(largest)
        return Group(summary, _heading(largest[index], f"{index + 1}/{len(largest)}"), _side_by_side(largest[index]))


def _heading(change: Change, rank: str) -> Text:
    group = change.old
    place = say("Step {step} · group {group}", step=group.step, group=group.group + 1)
    answer = "" if group.answer is None else f"  {say('answer')} {one_line(group.answer)[-_LONGEST_COMPLETION:]}"
    asked = one_line(question(group.prompt))[-_LONGEST_COMPLETION:]
    return Text.assemble((f"\n{say('Largest changes')} {rank} · {place}\n", "cyan"), asked, (answer, "dim"))


def _side_by_side(change: Change) -> Table:
    table = Table(box=None, padding=(0, 2, 0, 0))
    for name in (say("old"), say("new")):
        table.add_column(name, no_wrap=True)
    table.add_column(say("completion (★ the best)"), overflow="fold")
    for rollout, *scores in zip(change.old.rollouts, _scores(change.old), _scores(change.new), strict=True):
        table.add_row(*scores, Text(in_one_line(rollout, _LONGEST_COMPLETION)))
    return table


def _scores(group: records.Group) -> list[Text]:
    best = best_of(totals(group)) if any(group_advantages(totals(group))) else set()
    return [
        Text.assemble(
            f"{'★' if index in best else ' '}{number(rollout.counted_reward):>7}",
            (f" {number(rollout.advantage, '+.2f')}", "green" if rollout.advantage > 0 else "red")
            if rollout.advantage
            else "",
        )
        for index, rollout in enumerate(group.rollouts)
    ]
