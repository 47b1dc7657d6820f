"""What an edit of the rewards would have made of the stored groups."""

from typing import Literal

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text
from textual.binding import Binding

from engine.core import records
from engine.methods.advantages import group_advantages
from sessions.formatting.transcripts import in_one_line
from sessions.formatting.wording import number, one_line, question
from sessions.rollouts import rescoring
from sessions.rollouts.rescoring import Change, Rescored, rescore, totals
from sessions.store.revisions import Edit
from sessions.store.session import Session
from tui.rollouts.contents import advantage_of
from tui.rollouts.inspector import place_of
from tui.widgets.jobs import Job
from tui.widgets.language import say
from tui.widgets.page import Page, arrows
from tui.widgets.text import error_text

Verdict = Literal["apply", "fork"]
_LONGEST_COMPLETION = 400


class EditPreview(Page[Verdict]):
    BINDINGS = [
        Binding("ctrl+s", "decide('apply')", "apply from here"),
        Binding("f", "decide('fork')", "fork with it"),
        *arrows("←→", "next change"),
    ]

    def __init__(self, session: Session, edit: Edit) -> None:
        super().__init__()
        self._steps = session.steps_done
        self._has_episodes = session.settings.environment is not None
        # The newest first, since a long run's figures appear as they come.
        self.job: Job[Rescored] = Job(self, lambda control: rescore(session, edit, range(self._steps, 0, -1), control))

    def action_decide(self, verdict: Verdict) -> None:
        if not self.job.error:
            self.dismiss(verdict)

    def draw(self) -> RenderableType:
        job, is_done, result = self.job, self.job.is_done, self.job.result
        self.frame.border_title = say("Preview of the edit")
        counts = {"done": len(result.means) if result else 0, "steps": self._steps}
        self.frame.border_subtitle = say("all {done} steps" if is_done else "{done} of {steps} steps…", **counts)
        if job.error:
            return error_text(job.error)
        if result is None:
            return Text(say("There are no stored groups yet.") if is_done else say("Trying it…"))
        all_hold = all(each.holds for each in result.pins)
        pins = Text("\n".join(rescoring.pin_lines(result.pins, say)), "green" if all_hold else "bold red")
        figures = Text("\n".join(rescoring.describe_rescoring(result, say)), "bold")
        summary = Text("\n").join(filter(None, [figures, pins]))
        if self._has_episodes:
            summary.append(f"\n{say(rescoring.STORED_TURNS)}", "dim")
        if not (largest := result.largest):
            return Group(summary, Text(f"\n{say('No ranking changes.')}"))
        index = self.index % len(largest)
        return Group(summary, _heading(largest[index], f"{index + 1}/{len(largest)}"), _side_by_side(largest[index]))


def _heading(change: Change, rank: str) -> Text:
    group = change.old
    answer = "" if group.answer is None else f"  {say('answer')} {one_line(group.answer)[-_LONGEST_COMPLETION:]}"
    asked = one_line(question(group.prompt))[-_LONGEST_COMPLETION:]
    return Text.assemble((f"\n{say('Largest changes')} {rank} · {place_of(group)}\n", "cyan"), asked, (answer, "dim"))


def _side_by_side(change: Change) -> Table:
    table = Table(box=None, padding=(0, 2, 0, 0))
    for name in (say("old"), say("new")):
        table.add_column(name, no_wrap=True)
    table.add_column(say("completion (★ the best)"), overflow="fold")
    for rollout, *scores in zip(change.old.rollouts, _scores(change.old), _scores(change.new), strict=True):
        table.add_row(*scores, Text(in_one_line(rollout, _LONGEST_COMPLETION)))
    return table


def _scores(group: records.Group) -> list[Text]:
    best = rescoring.best_of(totals(group)) if any(group_advantages(totals(group))) else set()
    return [
        Text.assemble(
            f"{'★' if index in best else ' '}{number(rollout.counted_reward):>7} ",
            advantage_of(rollout) if rollout.advantage else "",
        )
        for index, rollout in enumerate(group.rollouts)
    ]
