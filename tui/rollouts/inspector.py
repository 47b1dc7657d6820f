"""One group in full, with nothing shortened; and one of its completions, token by token."""

import math
from itertools import groupby
from operator import itemgetter

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import VerticalScroll
from textual.widgets import Static

from engine.core.records import Group, Rollout
from engine.data.rows.turns import reply_text
from sessions.formatting.transcripts import in_lines, turn_count
from sessions.formatting.wording import (
    content_text,
    named_figures,
    number,
    one_line,
    printable,
    question,
    rollout_scores,
)
from tui.rollouts.cards import View
from tui.rollouts.contents import Card, cards_of, headline
from tui.rollouts.diff import Diff, legend, with_marks_beneath
from tui.rollouts.picture import draw_picture
from tui.rollouts.transcript import in_full
from tui.widgets.language import KeyHints, say
from tui.widgets.page import FRAME, Modal, Page, arrows

ENDINGS = {
    "stop": "ended by itself",
    "length": "cut at the limit",
    "turns": "stopped at the turn limit",
    None: "unfinished",
}
# In cells: a card's border and padding.
_CARD_FRAME = 4
# From the least probability that each is for. They grow heavier without colour too.
SHADES = {0.9: "", 0.5: "white on #3a3a1c", 0.1: "underline white on #6b4500", 0.0: "bold underline white on #9e1c1c"}
# For what the environment wrote, which has no probability.
_UNTRAINED = "dim italic"
_LEAST_LIKELY_LISTED = 5


class Inspector(Modal[None]):
    BINDINGS = [Binding("escape,enter,q", "dismiss", "close")]

    def __init__(self, group: Group, selected: int, view: View) -> None:
        super().__init__()
        self._group, self._selected, self._view = group, selected, view

    def compose(self) -> ComposeResult:
        group, view = self._group, self._view
        turns = [{"role": "prompt", "content": group.prompt}] if isinstance(group.prompt, str) else group.prompt
        with VerticalScroll(classes="dialog") as page:
            version = say("rewards v{version}", version=group.reward_version) if group.rollouts[0].rewards else ""
            place = place_of(group)
            page.border_title = f"{place} · {version}" if version and group.reward_version else place
            page.border_subtitle = Text(" · ").join(filter(None, [legend(view.diff), Text(say("↑↓ scroll"))]))
            width, height = self.app.size
            for path in view.images:
                lines = draw_picture(path, max(8, width - FRAME), max(2, height - 2 * FRAME), view.in_colour)
                yield Static(Text("\n").join(lines), classes="picture")
            said = [(turn["role"], reply_text(turn | {"content": content_text(turn["content"])})) for turn in turns]
            for role, content in said if group.answer is None else [*said, ("answer", group.answer)]:
                yield Static(Text.assemble((f"{printable(role)}: ", "dim"), printable(content)))
            if tools := [one_line(tool["function"]["name"]) for tool in group.environment.get("tools") or ()]:
                yield Static(Text.assemble((f"{say('tools')}: ", "dim"), (", ".join(tools), "cyan")))
            for index, card in enumerate(cards_of(group, view.diff, printable)):
                text = card.text
                if view.diff is Diff.MARKED:
                    wrapped = text.wrap(self.app.console, max(8, width - FRAME - _CARD_FRAME), overflow="fold")
                    text = Text("\n").join(with_marks_beneath(list(wrapped)))
                yield _completion(index, card, text).set_class(index == self._selected, "selected")
        yield KeyHints()

    def change_language(self) -> None:
        self.refresh(recompose=True)

    def on_mount(self) -> None:
        if self._selected:
            self.call_after_refresh(self.query_one(".selected").scroll_visible, animate=False)


def place_of(group: Group) -> str:
    return say("Step {step} · group {group}", step=group.step, group=group.group + 1)


def _length_and_ending(rollout: Rollout) -> str:
    facts = {"count": rollout.length, "ending": say(ENDINGS[rollout.finish])}
    if not rollout.turns:
        return say("{count} tokens, {ending}", **facts)
    return say("turns: {turns}, the model's tokens: {count}, {ending}", turns=turn_count(rollout.turns), **facts)


def _completion(index: int, card: Card, text: Text) -> Static:
    ending = _length_and_ending(card.rollout) if card.is_text else ""
    facts = Text(f"{named_figures(card.scores)}  {ending}".strip(), "dim")
    shown = Static(Text("\n").join([text, *card.notes, facts]), classes="completion")
    shown.border_title = Text.assemble(f"{index + 1} · ", card.headline)
    return shown


class TokenView(Page[None]):
    """What the model saw, how sure it was of each token, and what each reward made of it."""

    BINDINGS = [
        Binding("i,q", "dismiss", show=False),
        *arrows("←→", "next completion"),
        Binding("y", "copy(False)", "copy it"),
        Binding("Y", "copy(True)", "copy the prompt"),
    ]

    def __init__(self, group: Group, index: int, printed_in_step: dict[str, str]) -> None:
        super().__init__()
        self._group, self.index, self._printed_in_step = group, index % len(group.rollouts), printed_in_step
        self._has_copied = False

    def action_move(self, change: int) -> None:
        self.index, self._has_copied = (self.index + change) % len(self._group.rollouts), False

    def action_copy(self, the_prompt: bool) -> None:
        rollout = self._group.rollouts[self.index]
        text = self._prompt if the_prompt else in_lines(rollout) if rollout.turns else rollout.completion
        self.app.copy_to_clipboard(text.encode(errors="replace").decode())
        self._has_copied = True

    def situation(self) -> object:
        return self._has_copied

    def draw(self) -> Text:
        group, rollout = self._group, self._group.rollouts[self.index]
        place = f"{place_of(group)} · {self.index + 1}/{len(group.rollouts)} · "
        self.frame.border_title = Text.assemble(place, headline(rollout))
        self.frame.border_subtitle = say("Sent to your terminal's clipboard.") if self._has_copied else say("↑↓ scroll")
        asked = say("The prompt, as the model saw it" if group.model_input else "The prompt")
        title = say("The episode" if rollout.turns else "The completion")
        sections = {
            asked: Text(printable(self._prompt)),
            f"{title} · {_length_and_ending(rollout)}": _shaded(rollout),
            **({} if group.answer is None else {say("The answer"): Text(printable(group.answer))}),
            say("Scores"): self._scores(rollout),
        }
        return Text("\n\n").join(Text.assemble((f"{name}\n", "bold"), text) for name, text in sections.items())

    @property
    def _prompt(self) -> str:
        return self._group.model_input or question(self._group.prompt)

    def _scores(self, rollout: Rollout) -> Text:
        lines = []
        for name, score in rollout_scores(rollout).items():
            lines.append(Text(f"{one_line(name)} {number(score, '.4g')}"))
            for about, printed in (("printed", rollout.printed), ("printed for the whole step", self._printed_in_step)):
                if name in printed:
                    lines.append(Text.assemble((f"  {say(about)}: ", "dim"), printable(printed[name].rstrip())))
        lines += [
            Text.assemble((f"{one_line(name)} {say('printed')}: ", "dim"), printable(text.rstrip()))
            for name, text in rollout.printed.items()
            if name not in rollout.rewards  # A tool, or a method of the environment.
        ]
        lines += [Text(one_line(f"{name}: {value}"), "dim") for name, value in rollout.logged.items()]
        return Text("\n").join(lines)


def _spelled(text: str) -> str:
    return printable(text).replace("\n", "↵\n")


def _shaded(rollout: Rollout) -> Text:
    if not rollout.token_texts or len(rollout.token_texts) != len(rollout.logprobs):
        return in_full(rollout) if rollout.turns else Text(printable(rollout.completion))
    mask = rollout.mask or [1] * len(rollout.logprobs)
    shaded, tokens = Text(), []
    for is_models, run in groupby(zip(mask, rollout.token_texts, rollout.logprobs, strict=False), itemgetter(0)):
        if not is_models:  # The brackets show without colour too.
            shaded.append(f"⟨{_spelled(''.join(text for _, text, _ in run))}⟩", _UNTRAINED)
            continue
        for _, text, logprob in run:
            tokens.append((text, probability := math.exp(min(logprob, 0))))
            shaded.append(_spelled(text), next(SHADES[least] for least in SHADES if probability >= least))
    key = Text(" ").join(Text(f"≥{least:.0%}" if least else "<10%", style) for least, style in SHADES.items())
    if untrained := mask.count(0):
        key.append(f"  ⟨{say('from the environment, not trained: {count} tokens', count=untrained)}⟩", _UNTRAINED)
    doubted = sorted(tokens, key=lambda token: token[1])[:_LEAST_LIKELY_LISTED]
    listed = "  ".join(f"‘{one_line(text)}’ {probability:.1%}" for text, probability in doubted)
    notes = [Text.assemble((f"{say('probability')} ", "dim"), key), Text(f"{say('least likely')} {listed}", "dim")]
    return Text("\n").join([shaded, *notes])
