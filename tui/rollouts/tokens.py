"""One rollout in full: what the model saw, how sure it was of each token, and what each reward made of it."""

import math
from itertools import groupby
from operator import itemgetter

from rich.text import Text
from textual.binding import Binding

from engine.core.records import Group, Rollout
from sessions.formatting.transcripts import in_lines
from sessions.formatting.wording import number, one_line, printable, question, rollout_scores
from tui.rollouts.contents import headline
from tui.rollouts.inspector import length_and_ending
from tui.rollouts.transcript import in_full
from tui.widgets.language import say
from tui.widgets.page import Page

# From the least probability that each is for. They grow heavier without colour too.
SHADES = {0.9: "", 0.5: "white on #3a3a1c", 0.1: "underline white on #6b4500", 0.0: "bold underline white on #9e1c1c"}
# For what the environment wrote, which has no probability.
_UNTRAINED = "dim italic"
_LEAST_LIKELY_LISTED = 5


class TokenView(Page[None]):
    BINDINGS = [
        Binding("i,q", "dismiss", show=False),
        Binding("right", "shift(1)", "next completion", key_display="←→", priority=True),
        Binding("left", "shift(-1)", show=False, priority=True),
        Binding("y", "copy(False)", "copy it"),
        Binding("Y", "copy(True)", "copy the prompt"),
    ]

    def __init__(self, group: Group, index: int, printed_in_step: dict[str, str]) -> None:
        super().__init__()
        self._group, self._index, self._printed_in_step = group, index % len(group.rollouts), printed_in_step
        self._has_copied = False

    def action_shift(self, change: int) -> None:
        self._index, self._has_copied = (self._index + change) % len(self._group.rollouts), False
        self.catch_up()

    def action_copy(self, the_prompt: bool) -> None:
        rollout = self._group.rollouts[self._index]
        text = self._prompt if the_prompt else in_lines(rollout) if rollout.turns else rollout.completion
        self.app.copy_to_clipboard(text.encode(errors="replace").decode())
        self._has_copied = True

    def situation(self) -> object:
        return self._index, self._has_copied

    def draw(self) -> Text:
        group, rollout = self._group, self._group.rollouts[self._index]
        place = say("Step {step} · group {group}", step=group.step, group=group.group + 1)
        self.frame.border_title = Text.assemble(
            f"{place} · {self._index + 1}/{len(group.rollouts)} · ", headline(rollout)
        )
        self.frame.border_subtitle = say("Sent to your terminal's clipboard.") if self._has_copied else say("↑↓ scroll")
        title = say("The episode" if rollout.turns else "The completion")
        sections = {
            say("The prompt, as the model saw it" if group.model_input else "The prompt"): Text(
                printable(self._prompt)
            ),
            f"{title} · {length_and_ending(rollout)}": _shaded(rollout),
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
            tokens.append((text, chance := math.exp(min(logprob, 0))))
            shaded.append(_spelled(text), next(SHADES[least] for least in SHADES if chance >= least))
    key = Text(" ").join(Text(f"≥{least:.0%}" if least else "<10%", style) for least, style in SHADES.items())
    if untrained := mask.count(0):
        key.append(f"  ⟨{say('from the environment, not trained: {count} tokens', count=untrained)}⟩", _UNTRAINED)
    doubted = sorted(tokens, key=lambda token: token[1])[:_LEAST_LIKELY_LISTED]
    listed = "  ".join(f"‘{one_line(text)}’ {chance:.1%}" for text, chance in doubted)
    notes = [Text.assemble((f"{say('probability')} ", "dim"), key), Text(f"{say('least likely')} {listed}", "dim")]
    return Text("\n").join([shaded, *notes])
