"""A chat with the policy. Each reply stands beside that of the model as it began, with the rewards' scores."""

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text
from textual.binding import Binding
from textual.containers import Horizontal, Vertical, VerticalScroll
from textual.widgets import Input

from engine.core.records import Question, Rollout
from sessions.formatting.transcripts import task_of
from sessions.formatting.wording import describe_scores, printable
from sessions.results.conversation import Conversation
from tui.followed_run import FollowedRun
from tui.rollouts.transcript import ending_mark, in_full
from tui.widgets.language import say
from tui.widgets.page import Page
from tui.widgets.text import error_text


class ChatPage(Page[None]):
    BINDINGS = [
        Binding("enter", "ask(False)", "send, or ask again", priority=True),
        Binding("enter", "ask(True)", "play", priority=True),
        Binding("ctrl+n", "start_afresh", "new chat", priority=True),
        Binding("tab", "app.focus_next", "image, answer"),
        Binding("pageup", "scroll(-1)", show=False, priority=True),
        Binding("pagedown", "scroll(1)", show=False, priority=True),
    ]
    AUTO_FOCUS = "Input"

    def __init__(self, run: FollowedRun, conversation: Conversation) -> None:
        super().__init__()
        self._run, self._conversation = run, conversation
        self._conversation.plays = run.settings.environment is not None
        self._asked: Question | None = None
        self._prompt, self._image, self._answer = (Input(compact=True) for _ in range(3))
        self._history = VerticalScroll(self.text, can_focus=False)
        self.frame = Vertical(self._history, self._prompt, Horizontal(self._image, self._answer), classes="dialog")

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action != "ask" or parameters == (self._conversation.plays,)

    def action_ask(self, plays: bool) -> None:
        typed = self._prompt.value, self._answer.value.strip(), self._image.value.strip()
        is_new = typed[0].strip() or typed[2] or plays
        question = self._conversation.next(*typed) if is_new else self._conversation.again()
        if question and not self._asked:
            self._asked, self.problem = question, ""
            self._run.send(question)

    def action_start_afresh(self) -> None:
        self._conversation.exchanges.clear()
        self._asked, self.problem = None, ""

    def action_scroll(self, pages: int) -> None:
        self._history.scroll_relative(y=pages * self._history.size.height, animate=False)

    def situation(self) -> object:
        run, answered = self._run, self._run.answered
        if self._asked and answered and answered.question == self._asked:
            self._asked, self.problem = None, answered.error
            if not answered.error:  # What was typed stays until it has been answered.
                self._conversation.record(answered.question, answered.rollouts)
                if self._prompt.value == answered.question.text:
                    self._prompt.clear()
                self._image.value = self._answer.value = ""
        elif self._asked and not run.has_runner:
            self._asked, self.problem = None, str(run.load_error or run.status.reason)
        return self._asked, list(self._conversation.exchanges), self._asked and run.progress

    def draw(self) -> RenderableType:
        run, parts = self._run, list[RenderableType]()
        plays = self._conversation.plays
        self.frame.border_title = say("Play an episode" if plays else "Chat with the model")
        self.frame.border_subtitle = say("Nothing here changes the run, or what it will sample.")
        self._prompt.placeholder = say("a task, or nothing for a held-out one" if plays else "a prompt")
        self._image.placeholder = say("an image's path, for a vision model")
        self._answer.placeholder = say("the right answer, for the rewards")
        for question, replies in self._conversation.exchanges:
            table = Table(
                box=None, expand=True, padding=(0, 2, 1, 0), header_style="dim", collapse_padding=True, pad_edge=False
            )
            for name in (say("now, at step {step}", step=run.steps_done), say("at the start")):
                table.add_column(name, ratio=1, overflow="fold")
            table.add_row(*map(_reply, replies))
            parts += [Text(f"› {printable(task_of(replies[0]) or question.text)}", "bold cyan"), table, Text()]
        if self._asked:
            activity = say(run.progress.activity) if run.progress.is_loading else say("playing" if plays else "writing")
            parts.append(Text(f"{printable(activity)}…", "italic"))
        self._history.call_after_refresh(self._history.scroll_end, animate=False)
        return Group(*parts, error_text(self.problem))


def _reply(reply: Rollout) -> Text:
    text = Text.assemble(in_full(reply) if reply.turns else printable(reply.completion), ending_mark(reply))
    scores = [Text(line, "dim" if index else "green") for index, line in enumerate(describe_scores(reply))]
    return Text("\n").join([text, *scores])
