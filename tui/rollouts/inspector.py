"""One group in full, with nothing shortened."""

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import VerticalScroll
from textual.screen import ModalScreen
from textual.widgets import Footer, Static

from engine.records import Group, Rollout
from sessions.wording import named_figures, printable
from tui.rollouts.cards import headline

_ENDINGS = {"stop": "ended by itself", "length": "cut at the limit", None: "unfinished"}


class Inspector(ModalScreen[None]):
    BINDINGS = [Binding("escape,enter,q", "dismiss", "close")]

    def __init__(self, group: Group, selected: int) -> None:
        super().__init__()
        self._group, self._selected = group, selected

    def compose(self) -> ComposeResult:
        group = self._group
        turns = [{"role": "prompt", "content": group.prompt}] if isinstance(group.prompt, str) else group.prompt
        answer = [] if group.answer is None else [{"role": "answer", "content": group.answer}]
        with VerticalScroll(classes="dialog") as page:
            version = f" · rewards v{group.reward_version}" if group.reward_version else ""
            page.border_title = f"Step {group.step} · group {group.group + 1}{version}"
            page.border_subtitle = "↑↓ scroll"
            for turn in [*turns, *answer]:
                yield Static(Text.assemble((f"{printable(turn['role'])}: ", "dim"), printable(turn["content"])))
            for index, rollout in enumerate(group.rollouts):
                yield _completion(index, rollout).set_class(index == self._selected, "selected")
        yield Footer(show_command_palette=False, compact=True)

    def on_mount(self) -> None:
        if self._selected:
            self.call_after_refresh(self.query_one(".selected").scroll_visible, animate=False)


def _completion(index: int, rollout: Rollout) -> Static:
    facts = f"{named_figures(rollout.rewards)}  {len(rollout.token_ids)} tokens, {_ENDINGS[rollout.finish]}"
    card = Static(Text.assemble(printable(rollout.completion), "\n", (facts.strip(), "dim")), classes="completion")
    card.border_title = Text.assemble(f"{index + 1} · ", headline(rollout))
    return card
