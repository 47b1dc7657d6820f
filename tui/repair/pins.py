"""The run's pins, and whether each holds under its latest rewards."""

from rich.text import Text
from textual.binding import Binding

from engine.core.errors import InputError
from sessions.editing.pins import Verdict, check_pins, describe_pins
from sessions.formatting.transcripts import in_one_line
from sessions.formatting.wording import number, one_line, question
from sessions.store.pins import Pin, read_pins, remove_pin
from sessions.store.session import Session
from tui.widgets.asking import Confirm
from tui.widgets.jobs import Job
from tui.widgets.language import say
from tui.widgets.page import Page, arrows
from tui.widgets.text import error_text, fitted

_LINES_PER_PIN = 4


class PinsPage(Page[None]):
    BINDINGS = [
        *arrows("↑↓", "move"),
        Binding("D,delete", "remove", "remove", key_display="D"),
    ]

    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session = session
        self._read()

    def action_move(self, change: int) -> None:
        self.index = (self.index + change) % max(1, len(self._pins))
        self.frame.scroll_to(y=max(0, _LINES_PER_PIN * (self.index - 2)), animate=False)

    def action_remove(self) -> None:
        def decide(answer: str | None) -> None:
            try:
                if answer:
                    remove_pin(self._session, self.index + 1)
                    self._read()
            except (InputError, OSError) as error:
                self.problem = str(error)

        if self._pins:
            asked = say("Remove pin {number}?", number=self.index + 1)
            self.app.push_screen(Confirm(asked, {"y": say("remove")}), decide)

    def draw(self) -> Text:
        self.frame.border_title = Text(f"{say('Pins')} · {one_line(self._session.name)}")
        if not self._pins:
            hint = say("There are no pins. In the rollouts, press + on a completion and - on one that it should beat.")
            return Text(hint)
        verdicts, problem = self.job.result or [], self.problem or self.job.error
        summary = Text((describe_pins(verdicts, say) or [say("Trying it…")])[0], "bold")
        lines = [error_text(problem) if problem else summary]
        for index, pin in enumerate(self._pins):
            lines += [Text(), *self._described(index, pin, verdicts[index] if index < len(verdicts) else None)]
        return Text("\n").join(lines)

    def _read(self) -> None:
        session = self._session
        self._pins = read_pins(session)
        self.index = min(self.index, max(0, len(self._pins) - 1))
        self.job: Job[list[Verdict]] = Job(
            self, lambda control: [check_pins(session, session.settings, session.reward_code(), control)]
        )

    def _described(self, index: int, pin: Pin, verdict: Verdict | None) -> list[Text]:
        width, line = self.app.size.width - 6, Text(f"{'›' if index == self.index else ' '} {index + 1} ")
        if verdict and verdict.holds:
            line.append(f"✓ {say('holds')}", "green")
        elif verdict:
            line.append(f"✗ {say('does not hold')}", "bold red")
        lines = [line.append(f"  {one_line(pin.note)}")]
        rewards = (verdict.better, verdict.worse) if verdict else (None, None)
        for sign, side, reward in zip("+-", pin.sides, rewards, strict=True):
            asked, said = one_line(question(side.group.prompt)[-width // 3 :]), in_one_line(side.rollout, width)
            lines.append(Text.assemble(f"    {sign} {number(reward):>7}  ", (f"{asked} → ", "dim"), said))
        return [fitted(line, width) for line in lines]
