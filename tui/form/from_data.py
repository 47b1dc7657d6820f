"""New run from my data: a file, and then the questions of `tiller new`. The form follows."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from rich.cells import cell_len, set_cell_size
from rich.text import Text
from textual.binding import Binding
from textual.containers import Vertical
from textual.widgets import Input
from textual.widgets.option_list import Option

from engine.core.control import Control
from engine.core.errors import InputError
from engine.data.formats.text_formats import DATA_SUFFIXES, suffix_of
from engine.settings import Settings
from sessions.formatting.wording import one_line
from sessions.new.files import settings_of
from sessions.new.proposal import Proposal
from sessions.new.questions import NONE, Interview, Question, preview
from sessions.new.reading import Source
from tui.widgets.jobs import Job
from tui.widgets.language import language, say
from tui.widgets.page import FRAME, Options, Page, arrows
from tui.widgets.text import error_text, fitted

_DATA_SUFFIXES = (*DATA_SUFFIXES, ".zip")
_MOST_LISTED, _MOST_PARTS_SHOWN = 500, 4


@dataclass(frozen=True)
class _Step:
    """A question, with the columns' roles and the first row as they stand."""

    interview: Interview
    asked: Question
    roles: dict[str, str]
    row: list[tuple[str, str]]


class FromData(Page[tuple[Path, Settings]]):
    BINDINGS = [
        Binding("enter", "choose", "choose", priority=True),
        *arrows("↑↓", "move"),
        Binding("tab", "complete", show=False, priority=True),
        Binding("escape", "back", "back"),
    ]

    def __init__(self, tasks: list[str] | None = None) -> None:
        """With `tasks` as its sources, it asks for no file."""
        super().__init__()
        self._tasks = tasks
        self._trail, self._source = list[_Step](), ""
        self._entry, self._list = Input(compact=True), Options(compact=True)
        self._list.can_focus, self._listed = False, object()
        self._replies: list[str] = []
        self.frame = Vertical(self.text, self._entry, self._list, classes="dialog")

    def on_mount(self) -> None:
        if self._tasks:
            self._open(self._tasks)

    def on_option_list_option_selected(self) -> None:
        self.action_choose()

    def action_move(self, change: int) -> None:
        self.catch_up()
        self._list.move(change)

    def action_complete(self) -> None:
        """A proposed text can then be edited."""
        self.catch_up()
        if self._reply:
            self._type(self._reply)

    def action_back(self) -> None:
        self.problem = ""
        if self._tasks and len(self._trail) + bool(self.job) <= 1:
            self.dismiss()
        elif self.job:
            self.job.cancel()
            self.job = None
        elif self._trail:
            self._trail.pop()
            self._type("" if self._trail else self._source)
        else:
            self.dismiss()

    def action_choose(self) -> None:
        self.catch_up()
        if self.job:
            return
        if (reply := self._reply) is None:
            self._type("")
        elif self._trail:
            step = self._trail[-1]
            self._go_on(lambda control: step.interview.after(step.asked, reply, control))
        elif reply.endswith("/") and reply != self._entry.value:
            self._type(reply)
        else:
            self._source = reply
            self._open(reply)

    def situation(self) -> object:
        if self.job and self.job.is_done:
            job, self.job = self.job, None
            self._take(job.result, job.error or "\n".join(map(say, job.notices)))
        listed = len(self._trail), self._entry.value, self.job, language()
        if listed != self._listed:
            self._listed, options = listed, {} if self.job or (self._tasks and not self._trail) else self._options()
            self._replies = list(options)
            self._list.set_options(_lines(options))
            self._list.highlighted = 0 if options else None
        return listed

    def draw(self) -> Text:
        self.frame.border_title = say("New run on a task" if self._tasks else "New run from my data")
        if self._trail:
            asked = self._trail[-1].asked
            lines, title = self._describe(self._trail[-1]), say(asked.title)
            narrow = say("type to narrow the list")
            self._entry.placeholder = say("or type {what}", what=say(asked.other)) if asked.other else narrow
        elif self._tasks:
            lines, title = [], ""
        else:
            lines = [Text(say("JSON, JSONL, CSV, Parquet, or a folder of images. Tab completes a path."), "dim")]
            title, self._entry.placeholder = say("Which data?"), say("a file, a folder, or a hub data set")
        is_unmatched = self._entry.value and not self._replies
        problem = say("Nothing matches. Enter shows every choice.") if is_unmatched else say(self.problem)
        state = Text(say("Reading the data…"), "italic") if self.job else error_text(problem)
        return Text("\n").join([*lines, state, Text(title, "bold")])

    @property
    def _reply(self) -> str | None:
        return None if self._list.highlighted is None else self._replies[self._list.highlighted]

    def _describe(self, step: _Step) -> list[Text]:
        source, width = step.interview.proposal.source, self.app.size.width - FRAME
        about = {"name": Path(source.name).name, "rows": source.size, "columns": ", ".join(source.columns)}
        lines = [
            Text(one_line(say("{name}: {rows} rows, with the columns {columns}", **about)), "bold"),
            Text(one_line("   ".join(f"{say(role)} ← {column}" for role, column in step.roles.items())), "cyan"),
        ]
        if source.tasks:
            names = ", ".join(task.name for task in source.tasks)
            lines = [Text(say("{names}: {rows} problems", names=names, rows=source.size), "bold")]
        lines = [fitted(line, width) for line in lines]
        for label, text in step.row[-_MOST_PARTS_SHOWN:]:
            line = Text.assemble((f"{one_line(say(label))}: ", "dim"), one_line(text))
            line.truncate(3 * width - 30, overflow="ellipsis")
            lines.append(line)
        return lines

    def _type(self, text: str) -> None:
        self._entry.value = text
        self._entry.action_end()

    def _open(self, source: str | list[str]) -> None:
        self._go_on(lambda control: Interview(Proposal(Source(source, {}, control))))

    def _go_on(self, reply: Callable[[Control], Interview]) -> None:
        self.problem, self.job = "", Job(self, lambda control: [_next(reply(control), control)])
        self._type("")

    def _take(self, result: _Step | Settings | None, problem: str) -> None:
        """After an error the question stays, to be answered otherwise."""
        self.problem = problem
        if isinstance(result, _Step):
            self._trail.append(result)
        elif result:
            source = self._trail[-1].interview.proposal.source
            name = source.name if not source.tasks else "mixture" if source.tasks[1:] else source.tasks[0].name
            self.dismiss((Path(name), result))

    def _options(self) -> dict[str, str]:
        typed = self._entry.value.strip()
        own = {typed: say("use this")} if typed else {}
        if not self._trail:
            return (paths := dict.fromkeys(_paths_like(typed), "")) | own | paths
        asked = self._trail[-1].asked
        found = {name: say(remark) for name, remark in asked.options.items() if typed.lower() in name.lower()}
        own = own if asked.other or typed in found else {}
        # A sentence or a whole name is meant as it is, and a word is to narrow the list.
        return own | found if " " in typed or typed in found else found | own


def _next(interview: Interview, control: Control) -> _Step | Settings:
    if (asked := interview.next_question()) is None:
        return settings_of(interview.proposal, control)
    try:
        return _Step(interview, asked, interview.proposal.examples.roles, preview(interview.proposal))
    except InputError as error:  # Another choice of columns may mend it.
        return _Step(interview, asked, {}, [("!", str(error))])


def _lines(options: dict[str, str]) -> list[Option]:
    names = [one_line(name or say(NONE)) for name in options]
    width = max((cell_len(name) for name, remark in zip(names, options.values(), strict=True) if remark), default=0)
    return [
        Option(Text.assemble((set_cell_size(name, max(width, cell_len(name))), "cyan"), (f"  {remark}", "dim")))
        for name, remark in zip(names, options.values(), strict=True)
    ]


def _paths_like(typed: str) -> list[str]:
    """The data files and folders whose path begins so. A folder's ends in `/`."""
    folder, slash, start = typed.rpartition("/")

    def is_wanted(path: Path) -> bool:
        if not path.name.lower().startswith(start.lower()) or (path.name.startswith(".") and not start):
            return False
        return suffix_of(path) in _DATA_SUFFIXES or path.is_dir()

    with contextlib.suppress(OSError, ValueError, RuntimeError):
        paths = (each for each in Path(folder + slash).expanduser().iterdir() if is_wanted(each))
        names = [folder + slash + each.name + ("/" if each.is_dir() else "") for each in islice(paths, _MOST_LISTED)]
        return sorted(names, key=lambda name: (name.endswith("/"), name))
    return []
