"""One group in full, with nothing shortened."""

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import VerticalScroll
from textual.widgets import Static

from engine.core.records import Group, Rollout
from engine.data.rows.turns import reply_text
from sessions.formatting.transcripts import turn_count
from sessions.formatting.wording import content_text, named_figures, one_line, printable
from tui.rollouts.cards import View
from tui.rollouts.contents import Card, cards_of
from tui.rollouts.diff import Diff, legend, with_marks_beneath
from tui.rollouts.picture import draw_picture
from tui.widgets.language import KeyHints, say
from tui.widgets.modal import Modal

ENDINGS = {
    "stop": "ended by itself",
    "length": "cut at the limit",
    "turns": "stopped at the turn limit",
    None: "unfinished",
}
# In cells: the dialog's border, padding and scroll bar, and a card's border and padding.
_FRAME, _CARD_FRAME = 5, 4


class Inspector(Modal[None]):
    BINDINGS = [Binding("escape,enter,q", "dismiss", "close")]

    def __init__(self, group: Group, selected: int, view: View | None = None) -> None:
        super().__init__()
        self._group, self._selected, self._view = group, selected, view or View()

    def compose(self) -> ComposeResult:
        group, view = self._group, self._view
        turns = [{"role": "prompt", "content": group.prompt}] if isinstance(group.prompt, str) else group.prompt
        answer = [] if group.answer is None else [{"role": "answer", "content": group.answer}]
        with VerticalScroll(classes="dialog") as page:
            version = say("rewards v{version}", version=group.reward_version) if group.rollouts[0].rewards else ""
            place = say("Step {step} · group {group}", step=group.step, group=group.group + 1)
            page.border_title = f"{place} · {version}" if version and group.reward_version else place
            page.border_subtitle = Text(" · ").join(
                part for part in (legend(view.diff), Text(say("↑↓ scroll"))) if part
            )
            width, height = self.app.size
            for path in view.images:
                lines = draw_picture(path, max(8, width - _FRAME), max(2, height - 2 * _FRAME), view.in_colour)
                yield Static(Text("\n").join(lines), classes="picture")
            for turn in [*turns, *answer]:
                content = (
                    turn["content"] if turn in answer else reply_text(turn | {"content": content_text(turn["content"])})
                )
                yield Static(Text.assemble((f"{printable(turn['role'])}: ", "dim"), printable(content)))
            if tools := [one_line(tool["function"]["name"]) for tool in group.environment.get("tools") or ()]:
                yield Static(Text.assemble((f"{say('tools')}: ", "dim"), (", ".join(tools), "cyan")))
            for index, card in enumerate(cards_of(group, view.diff, printable)):
                text = card.text
                if view.diff is Diff.MARKED:
                    wrapped = text.wrap(self.app.console, max(8, width - _FRAME - _CARD_FRAME), overflow="fold")
                    text = Text("\n").join(with_marks_beneath(list(wrapped)))
                yield _completion(index, card, text).set_class(index == self._selected, "selected")
        yield KeyHints()

    def on_mount(self) -> None:
        if self._selected:
            self.call_after_refresh(self.query_one(".selected").scroll_visible, animate=False)


def length_and_ending(rollout: Rollout) -> str:
    facts = {"count": rollout.length, "ending": say(ENDINGS[rollout.finish])}
    if not rollout.turns:
        return say("{count} tokens, {ending}", **facts)
    return say("turns: {turns}, the model's tokens: {count}, {ending}", turns=turn_count(rollout.turns), **facts)


def _completion(index: int, card: Card, text: Text) -> Static:
    facts = Text(f"{named_figures(card.scores)}  {length_and_ending(card.rollout) * card.is_text}".strip(), "dim")
    shown = Static(Text("\n").join([text, *card.notes, facts]), classes="completion")
    shown.border_title = Text.assemble(f"{index + 1} · ", card.headline)
    return shown
