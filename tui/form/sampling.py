"""Before a new run starts: whether the model can learn from its rewards, and what to do if it cannot."""

from dataclasses import dataclass, field

from rich.text import Text
from textual.binding import Binding
from textual.containers import Vertical, VerticalScroll

from engine.core.control import Control
from engine.core.records import Metrics
from engine.settings import Settings
from engine.settings.keys import Changes, Document
from engine.settings.loading import validate
from sessions.formatting.wording import one_line
from sessions.results.learnability import ALREADY_SOLVED, HEADING, READY, describe_sampled, sample_run
from tui.widgets.jobs import Job, job_in_worker
from tui.widgets.language import language, say
from tui.widgets.page import Options, Page, arrows
from tui.widgets.text import check_lines, error_text

_BAR_CELLS = 30


@dataclass(frozen=True)
class Decision:
    """With `changes`, it is to be checked again with those."""

    sft_first: bool = False
    changes: Changes = field(default_factory=dict)


class SamplePage(Page[Decision]):
    BINDINGS = [
        Binding("enter", "choose", "choose", priority=True),
        *arrows("↑↓", "move"),
        Binding("ctrl+s", "start", "start without waiting", priority=True),
        Binding("pageup", "page(-1)", show=False, priority=True),
        Binding("pagedown", "page(1)", show=False, priority=True),
        Binding("escape", "dismiss", "back"),
    ]

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.job: Job[Metrics] = job_in_worker(self, sample, document=settings.to_document())
        self._method, self._list, self._listed = settings.method.name, Options(compact=True), object()
        self._list.can_focus = False
        self._report = VerticalScroll(self.text)
        self.frame = Vertical(self._report, self._list, classes="dialog")

    def on_option_list_option_selected(self) -> None:
        self.action_choose()

    def action_move(self, change: int) -> None:
        self._list.move(change)

    def action_page(self, change: int) -> None:
        (self._report.scroll_page_down if change > 0 else self._report.scroll_page_up)()

    def action_choose(self) -> None:
        self.catch_up()
        if self._list.highlighted is not None:
            self.dismiss(list(self._choices().values())[self._list.highlighted])

    def action_start(self) -> None:
        self.dismiss(Decision())

    def situation(self) -> object:
        if self.job.is_done and self._listed != language():
            self._listed = language()
            self._list.set_options([Text(choice, "cyan") for choice in self._choices()])
            self._list.highlighted = 0
            self._report.anchor()  # The verdict is last.
        return self.job.progress

    def draw(self) -> Text:
        self.frame.border_title = say(HEADING)
        if self.job.error:
            return error_text(self.job.error)
        if self.job.result:
            return check_lines(describe_sampled(self.job.result, say, with_command=False))
        lines = [Text(say("The model answers a few rows first, to show whether the rewards can teach it."))]
        if (progress := self.job.progress).activity:
            filled = _BAR_CELLS * progress.done // (progress.total or 1)
            bar = f"  {'█' * filled:░<{_BAR_CELLS}} {progress.done}/{progress.total}" if progress.total else "…"
            lines.append(Text.assemble((one_line(say(progress.activity)), "italic"), bar))
        return Text("\n\n").join(lines)

    def _choices(self) -> dict[str, Decision | None]:
        """The advised one is first."""
        sampled, back = self.job.result, {say("Back to the settings"): None}
        if sampled is None:
            return {**back}
        if sampled["verdict"] == READY:
            return {say("Start"): Decision(), **back}
        if sampled["verdict"] == ALREADY_SOLVED:
            return {**back, say("Start anyway"): Decision()}
        choices: dict[str, Decision | None] = {}
        if changes := sampled["changes"]:
            told = one_line(", ".join(f"{key} = {value}" for key, value in changes.items()))
            choices[say("Set {changes}, and check again", changes=told)] = Decision(changes=changes)
        if sampled["can_sft"]:
            choices[say("Run SFT first, and then {method}", method=self._method)] = Decision(sft_first=True)
        return {**choices, **back, say("Start anyway"): Decision()}


def sample(document: Document, control: Control) -> Metrics:
    return sample_run(validate(document), control)
