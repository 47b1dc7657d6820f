"""New run on a task: the library's tasks, with an example of each. The questions of `tiller new` follow."""

from pathlib import Path

from rich.text import Text
from textual.binding import Binding
from textual.containers import Horizontal, Vertical, VerticalScroll
from textual.widgets import Input
from textual.widgets.option_list import Option

from engine.library.catalogue import TaskInfo, list_tasks
from engine.settings import Settings
from engine.settings.library import PREFIX
from sessions.formatting.wording import printable
from sessions.new.tasks import matching
from tui.form.from_data import FromData
from tui.widgets.jobs import Job
from tui.widgets.language import language, say
from tui.widgets.page import Options, Page, arrows
from tui.widgets.text import error_text


class TaskPicker(Page[tuple[Path, Settings]]):
    BINDINGS = [
        Binding("enter", "choose", "choose", priority=True),
        *arrows("↑↓", "move"),
        Binding("tab", "mark", "add to a mixture", priority=True),
        Binding("pagedown", "page(1)", "scroll the example", priority=True),
        Binding("pageup", "page(-1)", show=False, priority=True),
        Binding("escape", "dismiss", "back"),
    ]
    is_about_the_run = False

    def __init__(self) -> None:
        super().__init__()
        self.job: Job[list[TaskInfo]] = Job(self, lambda control: [list_tasks(control)])
        self._entry, self._list, self._example = Input(compact=True), Options(compact=True), VerticalScroll(self.text)
        self._list.can_focus = self._example.can_focus = False
        self._found: dict[str, TaskInfo] = {}
        self._marked: list[str] = []
        self._listed: object = None
        self.frame = Vertical(self._entry, Horizontal(self._list, self._example), classes="dialog")

    def on_option_list_option_highlighted(self) -> None:
        self._example.scroll_home(animate=False)
        self.catch_up()

    def action_move(self, change: int) -> None:
        self.catch_up()
        self._list.move(change)

    def action_page(self, change: int) -> None:
        (self._example.scroll_page_down if change > 0 else self._example.scroll_page_up)()

    def action_mark(self) -> None:
        """The search is selected, so that typing begins the next one."""
        self.catch_up()
        if name := self._list.chosen:
            (self._marked.remove if name in self._marked else self._marked.append)(name)
            self._list.replace_option_prompt(name, self._line(name))
            self._entry.select_all()

    def action_choose(self) -> None:
        """Those that are marked, or else the highlighted one."""
        self.catch_up()
        if names := self._marked or list(filter(None, [self._list.chosen])):
            self.app.push_screen(FromData([PREFIX + name for name in names]), self._go_on)

    def situation(self) -> object:
        if (listed := (self._entry.value, self.job.is_done, language())) != self._listed:
            self._listed = listed
            self._found = {task.name: task for task in matching(self.job.result or [], self._entry.value, say)}
            self._list.set_options(self._options())
            self._list.highlighted = None
            self._list.action_first()
        return listed, self._list.chosen, len(self._marked), self.job.progress

    def draw(self) -> Text:
        self.frame.border_title = say("New run on a task")
        marked = say("mixed: {names}", names=", ".join(self._marked))
        self.frame.border_subtitle = marked if self._marked else say("{count} found", count=len(self._found))
        self._entry.placeholder = say("type to narrow the list")
        if self.job.error:
            return error_text(self.job.error)
        if not self.job.is_done:
            progress = self.job.progress
            count = f" {progress.done}/{progress.total}" if progress.total else ""
            return Text(say("Making an example of each task…") + count, "italic")
        if not (task := self._found.get(self._list.chosen)):
            return Text(say("No task matches."), "yellow")
        about = say("{category} · levels: {count}", category=say(task.category), count=len(task.levels))
        heading = Text.assemble((say(task.description), "bold"), "\n", (about, "dim"))
        label = say("answer") + ("\n" if "\n" in task.answer else " ")
        answer = Text.assemble((label, "dim"), (printable(task.answer), "cyan"))
        return Text("\n\n").join([heading, Text(printable(task.question.strip())), answer])

    def _go_on(self, found: tuple[Path, Settings] | None) -> None:
        if found:
            self.dismiss(found)

    def _options(self) -> list[Option]:
        """Under their categories, unless a search has put them in its own order."""
        options, category = [], ""
        for task in self._found.values():
            if task.category != category and not self._entry.value.strip():
                category = task.category
                options.append(Option(Text(say(category), "bold"), disabled=True))
            options.append(Option(self._line(task.name), id=task.name))
        return options

    def _line(self, name: str) -> Text:
        return Text.assemble(("✓ " if name in self._marked else "  ", "green"), (name, "cyan"))
