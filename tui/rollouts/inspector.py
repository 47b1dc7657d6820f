"""One group in full, with nothing shortened."""

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import VerticalScroll
from textual.screen import ModalScreen
from textual.widgets import Footer, Static

from engine.records import Group, Rollout
from sessions.wording import content_text, named_figures, printable
from tui.rollouts.cards import View, headline
from tui.rollouts.diff import Diff, legend, with_edits, with_marks_beneath
from tui.rollouts.picture import draw_picture

_ENDINGS = {"stop": "ended by itself", "length": "cut at the limit", None: "unfinished"}
# In cells: the dialog's border, padding and scroll bar, and a card's border and padding.
_FRAME, _CARD_FRAME = 5, 4


class Inspector(ModalScreen[None]):
    BINDINGS = [Binding("escape,enter,q", "dismiss", "close")]

    def __init__(self, group: Group, selected: int, view: View | None = None) -> None:
        super().__init__()
        self._group, self._selected, self._view = group, selected, view or View()

    def compose(self) -> ComposeResult:
        group, view = self._group, self._view
        turns = [{"role": "prompt", "content": group.prompt}] if isinstance(group.prompt, str) else group.prompt
        answer = [] if group.answer is None else [{"role": "answer", "content": group.answer}]
        with VerticalScroll(classes="dialog") as page:
            version = f" · rewards v{group.reward_version}" if group.reward_version else ""
            page.border_title = f"Step {group.step} · group {group.group + 1}{version}"
            page.border_subtitle = Text(" · ").join(part for part in (legend(view.diff), Text("↑↓ scroll")) if part)
            width, height = self.app.size
            for path in view.images:
                lines = draw_picture(path, max(8, width - _FRAME), max(2, height - 2 * _FRAME), view.in_colour)
                yield Static(Text("\n").join(lines), classes="picture")
            for turn in [*turns, *answer]:
                content = turn["content"] if turn in answer else content_text(turn["content"])
                yield Static(Text.assemble((f"{printable(turn['role'])}: ", "dim"), printable(content)))
            for index, rollout in enumerate(group.rollouts):
                text = with_edits(rollout, group.answer, view.diff, printable)
                if view.diff is Diff.MARKED:
                    wrapped = text.wrap(self.app.console, max(8, width - _FRAME - _CARD_FRAME), overflow="fold")
                    text = Text("\n").join(with_marks_beneath(list(wrapped)))
                yield _completion(index, rollout, text).set_class(index == self._selected, "selected")
        yield Footer(show_command_palette=False, compact=True)

    def on_mount(self) -> None:
        if self._selected:
            self.call_after_refresh(self.query_one(".selected").scroll_visible, animate=False)


def _completion(index: int, rollout: Rollout, text: Text) -> Static:
    facts = f"{named_figures(rollout.rewards)}  {len(rollout.token_ids)} tokens, {_ENDINGS[rollout.finish]}"
    card = Static(Text.assemble(text, "\n", (facts.strip(), "dim")), classes="completion")
    card.border_title = Text.assemble(f"{index + 1} · ", headline(rollout))
    return card
