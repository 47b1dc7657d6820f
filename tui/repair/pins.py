"""The run's pins, and whether each holds under its latest rewards."""

from rich.text import Text
from textual.binding import Binding

from engine.core.errors import InputError
from sessions.editing.pins import Verdict, check_pins, describe_pins
from sessions.formatting.transcripts import in_one_line
from sessions.formatting.wording import number, one_line, printable, question
from sessions.store.pins import Pin, read_pins, remove_pin
from sessions.store.session import Session
from tui.widgets.asking import Confirm
from tui.widgets.columns import fitted
from tui.widgets.jobs import Job
from tui.widgets.language import say
from tui.widgets.page import Page

_LINES_PER_PIN = 4


class PinsPage(Page[None]):
    BINDINGS = [
        Binding("down", "move(1)", "move", key_display="↑↓", priority=True),
        Binding("up", "move(-1)", show=False, priority=True),
        Binding("D,delete", "remove", "remove", key_display="D"),
    ]

    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session, self._index, self._problem = session, 0, ""
        self._read()

    def action_move(self, change: int) -> None:
        self._index = (self._index + change) % max(1, len(self._pins))
        self.frame.scroll_to(y=max(0, _LINES_PER_PIN * (self._index - 2)), animate=False)

    def action_remove(self) -> None:
        def decide(answer: str | None) -> None:
            try:
                if answer:
                    remove_pin(self._session, self._index + 1)
                    self._read()
            except (InputError, OSError) as error:
                self._problem = str(error)

        if self._pins:
            self.app.push_screen(
                Confirm(say("Remove pin {number}?", number=self._index + 1), {"y": say("remove")}), decide
            )

    def situation(self) -> object:
        return self._job, self._job.is_done, self._index, self._problem

    def draw(self) -> Text:
        self.frame.border_title = Text(f"{say('Pins')} · {one_line(self._session.name)}")
        if not self._pins:
            return Text(
                say("There are no pins. In the rollouts, press + on a completion and - on one that it should beat.")
            )
        verdicts = self._job.items[0] if self._job.items else []
        problem = self._problem or self._job.error
        lines = [
            Text(printable(problem), "bold red")
            if problem
            else Text((describe_pins(verdicts, say) or [say("Trying it…")])[0], "bold")
        ]
        for index, pin in enumerate(self._pins):
            lines += [Text(), *self._described(index, pin, verdicts[index] if index < len(verdicts) else None)]
        return Text("\n").join(lines)

    def _read(self) -> None:
        session = self._session
        self._pins = read_pins(session)
        self._index = min(self._index, max(0, len(self._pins) - 1))
        self._job = Job[list[Verdict]](
            self, lambda control: [check_pins(session, session.settings, session.reward_code(), control)]
        )

    def _described(self, index: int, pin: Pin, verdict: Verdict | None) -> list[Text]:
        width = self.app.size.width - 6
        outcome = (
            ""
            if verdict is None
            else (f"✓ {say('holds')}", "green")
            if verdict.holds
            else (f"✗ {say('does not hold')}", "bold red")
        )
        lines = [
            Text.assemble(f"{'›' if index == self._index else ' '} {index + 1} ", outcome, f"  {one_line(pin.note)}")
        ]
        for sign, side, reward in zip(
            "+-", pin.sides, (verdict.better, verdict.worse) if verdict else (None, None), strict=True
        ):
            asked = one_line(question(side.group.prompt)[-width // 3 :])
            lines.append(
                Text.assemble(
                    f"    {sign} {number(reward):>7}  ",
                    (f"{asked} → ", "dim"),
                    in_one_line(side.rollout, width),
                )
            )
        return [fitted(line, width) for line in lines]
