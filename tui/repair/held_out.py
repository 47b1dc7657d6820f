"""The held-out prompts by what became of them, and one of them through every evaluation."""

import math
from collections import Counter

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text
from textual.binding import Binding
from textual.containers import Container, VerticalScroll
from textual.widgets.option_list import Option

from engine.core.records import Group
from sessions.formatting.transcripts import in_one_line
from sessions.formatting.wording import number, one_line, question, rollout_scores, standing
from sessions.rollouts.held_out import BECAME_RIGHT, BECAME_WRONG, CHANGES, Trail, pass_rule_of, trails_of
from sessions.store.session import Session
from tui.rollouts.cards import View
from tui.rollouts.inspector import Inspector
from tui.widgets.jobs import Job
from tui.widgets.language import language, say
from tui.widgets.page import Options, Page, arrows
from tui.widgets.text import error_text

_STYLES = {BECAME_RIGHT: "bold green", BECAME_WRONG: "bold red"}
_MOST_MARKS, _LONGEST_TEXT, _MOST_STEPS = 12, 400, 50


class HeldOutPage(Page[None]):
    BINDINGS = [
        Binding("enter", "inspect", "inspect", priority=True),
        *arrows("←→", "from step"),
        Binding("right_square_bracket", "move(1, 1)", "to step", key_display="[ ]"),
        Binding("left_square_bracket", "move(-1, 1)", show=False),
        Binding("n", "next_kind", "next kind"),
        Binding("tab", "app.focus_next", show=False),
    ]

    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session, self._list = session, Options(compact=True)
        self.frame = Container(self._list, VerticalScroll(self.text), classes="dialog")
        self.job: Job[list[Trail]] = Job(self, lambda control: [trails_of(session, control)])
        self._steps: list[int] = []
        # The two evaluations that are compared, as places among the steps.
        self._ends, self._listed = [0, -1], object()

    def action_move(self, change: int, end: int = 0) -> None:
        if self._steps:
            self._ends[end] = max(0, min(self._ends[end] % len(self._steps) + change, len(self._steps) - 1))
            self._ends[1 - end] = (max, min)[end](self._ends[1 - end] % len(self._steps), self._ends[end])

    def action_next_kind(self) -> None:
        headings = [index for index, option in enumerate(self._list.options) if option.disabled]
        if headings:
            heading = next((index for index in headings if index > (self._list.highlighted or 0)), headings[0])
            self._list.highlighted = heading + 1
            self._list.scroll_to(y=heading, animate=False)

    def action_inspect(self) -> None:
        if trail := self._trail:
            steps = [step for step in trail.offsets if step <= self._steps[self._ends[1]]]
            group = self._group(trail, max(steps, default=min(trail.offsets)))
            self.app.push_screen(Inspector(group, 0, View(self._session.image_paths(group))))

    def situation(self) -> object:
        if self.job.items and self._listed != (listed := (list(self._ends), language())):
            self._listed, self._steps = listed, sorted({step for trail in self.job.items[0] for step in trail.shares})
            self._relist(self.job.items[0])
        return self._listed, self._list.highlighted

    def draw(self) -> RenderableType:
        self.frame.border_title = Text(f"{say('Held-out prompts')} · {one_line(self._session.name)}")
        self.frame.set_class(self.app.size.width >= 110, "side-by-side")
        if self.job.error:
            return error_text(self.job.error)
        if (trail := self._trail) is None:
            why = say("No evaluation has kept its completions yet." if self.job.is_done else "Reading the evaluations…")
            return Text(why)
        table = Table.grid(padding=(0, 1))
        for wraps in (False, False, True):
            table.add_column(no_wrap=not wraps, overflow="fold")
        for name, text in (("prompt", question(trail.first.prompt)), ("answer", trail.first.answer)):
            if text is not None:
                table.add_row(Text(say(name), "dim"), "", Text(one_line(str(text)[-_LONGEST_TEXT:]), "bold"))
        steps = list(trail.offsets)
        for step in steps if len(steps) <= _MOST_STEPS else [*steps[: -1 : len(steps) // _MOST_STEPS + 1], steps[-1]]:
            is_end = step in (self._steps[end] for end in self._ends)
            label = Text(say("step {step}", step=step), "bold" if is_end else "dim")
            table.add_row(label, _mark(trail.shares[step]), _said(self._group(trail, step)))
        return table

    @property
    def _trail(self) -> Trail | None:
        return self.job.items[0][int(self._list.chosen)] if self._list.chosen else None

    def _group(self, trail: Trail, step: int) -> Group:
        return Group.from_json(self._session.held_out.row_at(trail.offsets[step]))

    def _relist(self, trails: list[Trail]) -> None:
        if not self._steps:
            return
        before, after = (self._steps[end] for end in self._ends)
        changes = [trail.change(before, after) for trail in trails]
        marked = self._steps[:: math.ceil(len(self._steps) / _MOST_MARKS)]
        counts, options = Counter(changes), []
        for kind in filter(counts.get, CHANGES):
            options.append(Option(Text(f"{say(kind)}: {counts[kind]}", _STYLES.get(kind, "bold")), disabled=True))
            for index, trail in enumerate(trails):
                if changes[index] == kind:
                    marks = Text().join(_mark(trail.shares.get(step)) for step in [*marked[:-1], self._steps[-1]])
                    asked = one_line(question(trail.first.prompt)[:_LONGEST_TEXT])
                    options.append(Option(Text.assemble(" ", marks, " ", asked), str(index)))
        self._list.set_options(options)
        self._list.highlighted = 1
        judge = f" ({rule.name})" if (rule := pass_rule_of(self._session)) else ""
        summary = say(
            "step {before} → {after}: {right} became right, {wrong} wrong",
            before=before,
            after=after,
            right=counts[BECAME_RIGHT],
            wrong=counts[BECAME_WRONG],
        )
        self.frame.border_subtitle = Text(summary + judge)


def _mark(share: float | None) -> Text:
    if share is None:
        return Text("·", "dim")
    if share in (0, 1):
        return Text("✓", "green") if share else Text("✗", "red")
    return Text("◐", "green" if share > 0.5 else "red")


def _said(group: Group) -> Text:
    """Each different completion once, the commonest first."""
    said = [in_one_line(each) if each.turns else each.completion for each in group.rollouts]
    counts, parts = Counter(said), []
    for completion, count in counts.most_common():
        rollout = group.rollouts[said.index(completion)]
        own = " ".join(f"{name} {number(value)}" for name, value in rollout_scores(rollout).items())
        scores, half = number(rollout.reward) if rollout.rewards else own, _LONGEST_TEXT // 2
        shown = completion if len(completion) <= _LONGEST_TEXT else f"{completion[:half]}…{completion[-half:]}"
        remark = " ".join(filter(None, [f"×{count}" if count > 1 else "", say(standing(rollout)), f"({scores})"]))
        parts.append(Text.assemble(one_line(shown) or say("(empty)"), (f" {remark}", "dim")))
    return Text("\n" if any(part.cell_len > 24 for part in parts) else "   ").join(parts)
