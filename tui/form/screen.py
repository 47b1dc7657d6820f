"""The form: a list of settings, one of which is being edited.

One input moves from line to line, so a hundred settings open at once, and keys typed in a burst keep their order.
"""

import threading
from collections.abc import Callable
from itertools import chain

from rich.text import Text
from textual import events
from textual.binding import Binding
from textual.containers import Horizontal, Vertical
from textual.widgets import Input, Static

from engine.core.declaration import Change
from engine.core.errors import InputError
from engine.settings.keys import change_needed
from sessions.editing.own_presets import own_preset_path, save_preset
from sessions.formatting.wording import one_line
from sessions.new.models import fetch_config, is_worth_fetching, suggested_models
from sessions.store.home import command_on
from sessions.store.revisions import Edit
from sessions.store.session import Session
from tui.editors.dialog import Dialog
from tui.followed_run import FollowedRun
from tui.form.draft import ADD_REWARD, TYPE_KEYS, Draft
from tui.form.rows import Line, View, help_for, lines_of, placeholder, remark_on_value
from tui.widgets.asking import AskForText
from tui.widgets.language import say
from tui.widgets.text import error_text

_MOVES = {"up": -1, "shift+tab": -1, "down": 1, "tab": 1}
_SECTION_MOVES = {"pageup": -1, "pagedown": 1}
_CHOICE_MOVES = {"left": -1, "right": 1, "space": 1}


class _Entry(Input):
    def __init__(self, take_key: Callable[[events.Key], bool]) -> None:
        super().__init__(compact=True)
        self._take_key = take_key

    def on_key(self, event: events.Key) -> None:
        if self._take_key(event):
            event.stop().prevent_default()


class Form(Dialog):
    """Subclasses say what applying it does."""

    # The most that may be changed of a session here.
    allowed = Change.LIVE
    heading: str
    BINDINGS = [
        Binding("down", "move(1)", "move", key_display="↑↓"),
        Binding("ctrl+f", "filter", "find"),
        Binding("ctrl+o", "toggle_all", "all settings", priority=True),
        Binding("ctrl+r", "save", "save preset", priority=True),
    ]

    def __init__(self, subject: str, draft: Draft, session: Session | None = None) -> None:
        """`subject` names the preset or session."""
        super().__init__()
        self.subject, self.draft, self.session = one_line(subject), draft, session
        self.key = "train.learning_rate" if session else "method.name"
        self._entry = _Entry(self._take_key)
        self._above, self._below = Static(), Static()
        self._label, self._note = Static(classes="label"), Static(classes="note")
        self._page = Vertical(self._above, Horizontal(self._label, self._entry, self._note), self._below, id="form")
        self._shown, self._first_line, self._lines = "", 0, list[Line]()
        self._matches: list[str] = []
        self._view, self._is_filtering, self._filter_line = View(), False, Static()
        self._models = suggested_models()
        self.frame = Vertical(self._filter_line, self._page, self.verdict, classes="dialog")

    def on_mount(self) -> None:
        self._entry.focus()
        self._go_to(self.key)

    def on_resize(self) -> None:
        self.call_after_refresh(self.redraw)

    def on_input_changed(self) -> None:
        if self._keep_typing():
            self.redraw()

    def on_click(self, event: events.Click) -> None:
        index = self._first_line + event.screen_y - self._page.region.y
        if self._page.region.contains(*event.screen_offset) and index < len(self._lines):
            self._keep_typing()
            self._go_to(self._lines[index].key or self.key)

    def on_mouse_scroll_down(self) -> None:
        self.action_move(1)

    def on_mouse_scroll_up(self) -> None:
        self.action_move(-1)

    def typed_edit(self) -> Edit:
        self._keep_typing()
        return Edit(self.draft.changes())

    def is_ready(self) -> bool:
        """If not, the cursor goes to what is wrong."""
        self._keep_typing()
        if problems := self.draft.problems():
            self._view.wanted, self._is_filtering = "", False
            self._go_to(next((key for key in self.draft.texts() if _is_at_fault(key, problems)), self.key))
        return not problems

    def action_move(self, change: int) -> None:
        self._keep_typing()
        keys = list(chain(*self._sections().values()))
        self._is_filtering = False
        self._go_to(keys[(keys.index(self.key) + change) % len(keys)])

    def _move_section(self, change: int) -> None:
        self._keep_typing()
        sections = list(self._sections().values())
        current = next(index for index, keys in enumerate(sections) if self.key in keys)
        self._go_to(sections[(current + change) % len(sections)][0], to_top=True)

    def action_filter(self, is_on: bool = True) -> None:
        self._keep_typing()
        self._view.wanted, self._is_filtering = "", is_on
        self.redraw()

    def action_toggle_all(self) -> None:
        self._keep_typing()
        self._view, self._is_filtering = View(not self._view.shows_all), False
        self.redraw()

    def action_cancel(self) -> None:
        """A filter goes first."""
        if self._is_filtering or self._view.wanted:
            self.action_filter(False)
        else:
            self.leave()

    def leave(self) -> None:
        super().action_cancel()

    def action_save(self) -> None:
        warned_of = ""

        def save(name: str) -> None:
            nonlocal warned_of
            if own_preset_path(name).exists() and name != warned_of:
                warned_of = name
                raise InputError(say("You have a preset of that name. Enter again replaces it."))
            save_preset(name, self.draft.settings(), self.session)
            self.tell(say("Saved. It is in the list, and `tiller run {name}` starts it.", name=name), "bold green")

        if self.is_ready():
            name = self.subject if self.subject.startswith("my-") else f"my-{self.subject}".replace("/", "-")
            self.app.push_screen(AskForText(say("Name of the preset"), name, save))

    def change_language(self) -> None:
        self._keep_typing()
        self._go_to(self.key)

    def redraw(self) -> None:
        draft, (width, height) = self.draft, self._page.size
        texts, problems = draft.texts(), draft.problems()
        faulty = {key for key in texts if _is_at_fault(key, problems)}
        allowed = self.allowed if self.session else None
        self._lines = lines = lines_of(draft, self._sections(faulty, texts), texts, faulty, self.key, allowed)
        at, height = next(index for index, line in enumerate(lines) if line.key == self.key), max(1, height)
        first = min(max(self._first_line, at - height + 2), max(0, at - 1), max(0, len(lines) - height))
        self._first_line = first = max(first, at - height + 1) if width else self._first_line
        for part, shown in ((self._above, lines[first:at]), (self._below, lines[at + 1 : first + height])):
            part.display = bool(shown) and bool(width)
            part.update(Text("\n").join(line.drawn(width) for line in shown))
        self._label.styles.width, self._note.styles.width = lines[at].label.cell_len, lines[at].note.cell_len
        self._filter_line.update(self._describe_view(texts))
        self._label.update(lines[at].label)
        self._note.update(lines[at].note)
        self.frame.border_title = Text(say(self.heading, name=self.subject))
        self.frame.border_subtitle = Text(say("ctrl+n takes a suggestion") if self._suggests else "")
        own = [text for key, text in problems.items() if _is_at_fault(self.key, {key: text})]
        self.verdict.update(Text("\n").join(filter(None, self._advice(texts[self.key], own or [*problems.values()]))))

    def _locked_because(self) -> str:
        if not self.session or change_needed(self.key) is Change.NEW_RUN:
            return say("The checkpoints would not fit another. Save a preset, change it there, and start a new run.")
        command = command_on(self.session, "fork", "--set", f"{self.key}=")
        return say("To change it, leave this and press f, or: {command}", command=f"{command}…")

    @property
    def _is_locked(self) -> bool:
        return self.session is not None and change_needed(self.key) > self.allowed

    @property
    def _suggests(self) -> bool:
        return self.key in TYPE_KEYS and not self._is_locked

    def _advice(self, text: str, problems: list[str]) -> list[Text]:
        """The setting's help, and beneath it the one thing that matters most."""
        if self._is_locked:
            second = Text(self._locked_because(), "yellow")
        elif self._suggests and (matches := self._matches or self._matching(text)) and matches != [text]:
            second = Text("  ").join(Text(name, "reverse" if name == text else "cyan") for name in matches)
        elif choices := self.draft.choices(self.key):
            second = Text(" ").join(Text(f"[{each}]" if each == text else each, "cyan") for each in choices)
        else:
            second = Text(remark_on_value(self.draft, self.key, text), "yellow")
        return [help_for(self.draft, self.key), error_text(say(problems[0]) if problems else ""), second]

    def _sections(self, faulty: set[str] | None = None, texts: dict[str, str] | None = None) -> dict[str, list[str]]:
        """The setting that is being edited is always among them."""
        texts, problems = texts or self.draft.texts(), self.draft.problems() if faulty is None else {}
        needed = {self.key, *(faulty or ()), *(key for key in texts if _is_at_fault(key, problems))}
        sections = self._view.sections(self.draft, texts, needed)
        if any(self.key in keys for keys in sections.values()):
            return sections
        return {name: [self.key] for name, keys in self.draft.sections().items() if self.key in keys}

    def _describe_view(self, texts: dict[str, str]) -> Text:
        view = self._view
        if self._is_filtering or view.wanted:
            lack = "" if view.sections(self.draft, texts, set()) else f"  {say('No setting matches.')}"
            typed = one_line(view.wanted) + ("▌" if self._is_filtering else "")
            return Text.assemble((f"{say('find')}: ", "dim"), (typed, "bold cyan"), (lack, "yellow"))
        if view.shows_all:
            return Text(say("Every setting that applies. ctrl+o shows the essentials."), "dim")
        return Text(say("The essentials. ctrl+o shows the rest, and ctrl+f finds one."), "dim")

    def _type_in_filter(self, event: events.Key) -> None:
        wanted = self._view.wanted
        if event.key == "enter":
            self._is_filtering = False
        else:
            self._view.wanted = wanted[:-1] if event.key == "backspace" else wanted + (event.character or "")
        found = [key for keys in self._view.sections(self.draft, self.draft.texts(), set()).values() for key in keys]
        typed = self._view.wanted.strip()
        self._go_to(typed if typed in found else found[0] if found and typed else self.key)

    def _take_key(self, event: events.Key) -> bool:
        choices = self.draft.choices(self.key)
        is_number = self.draft.field(self.key).annotation in (int, float, int | None, float | None)
        if self._is_filtering and (event.is_printable or event.key in ("enter", "backspace")):
            self._type_in_filter(event)
        elif event.key == "ctrl+f" or (event.key == "slash" and (choices or self._is_locked or is_number)):
            self.action_filter()
        elif event.key in _MOVES:
            self.action_move(_MOVES[event.key])
        elif event.key in _SECTION_MOVES:
            self._move_section(_SECTION_MOVES[event.key])
        elif event.key == "enter":
            self._submit()
        elif self._is_locked:
            return event.is_printable
        elif event.key == "ctrl+n" and self._suggests:
            self._take_suggestion()
        elif choices and (event.key in _CHOICE_MOVES or event.is_printable):
            at = choices.index(self._shown) if self._shown in choices else -1
            onward = choices[at + 1 :] + choices[: at + 1]
            by_letter = next((each for each in onward if each.startswith(event.character or " ")), self._shown)
            change = _CHOICE_MOVES.get(event.key)
            self._set(choices[(at + change) % len(choices)] if change else by_letter)
        else:
            return False
        return True

    def _submit(self) -> None:
        self._keep_typing()
        if self.key != ADD_REWARD or not self._shown.strip():
            self.action_apply()
            return
        try:
            self.draft.add_reward()
        except InputError as error:
            self.tell(str(error), "bold red")
        else:
            self._go_to(ADD_REWARD)

    def _matching(self, text: str) -> list[str]:
        """A name that is already whole is offered the others."""
        text = "" if text in self._models else text.strip().lower()
        return [name for name in self._models if text in name.lower()]

    def _take_suggestion(self) -> None:
        self._keep_typing()
        if matches := self._matches or self._matching(self._shown):
            at = matches.index(self._shown) + 1 if self._shown in matches else 0
            self._matches = matches[at:] + matches[:at]
            self._set(self._matches[0])

    def _set(self, text: str) -> None:
        self.draft.type(self.key, text)
        self._show_entry(text)
        self.redraw()

    def _keep_typing(self) -> bool:
        """Whether there was any."""
        if self._entry.value == self._shown:
            return False
        if self._is_locked or self.draft.choices(self.key):  # A paste or a deletion got past `_take_key`.
            self._show_entry(self._shown)
            return False
        self._shown, self._matches = self._entry.value, []
        self.draft.type(self.key, self._shown)
        return True

    def _go_to(self, key: str, to_top: bool = False) -> None:
        if self._suggests and key != self.key and is_worth_fetching(name := self._shown.strip()):
            threading.Thread(target=self._fill_in_type, args=(name,), daemon=True).start()
        self.key, self._matches = key, []
        self._first_line = len(self._lines) if to_top else self._first_line
        self._entry.placeholder = placeholder(self.draft, key)
        self._show_entry(self.draft.texts()[key])
        self.redraw()

    def _show_entry(self, text: str) -> None:
        self._shown = self._entry.value = text
        self._entry.select_all()

    def _fill_in_type(self, name: str) -> None:
        fetch_config(name)
        if self.is_attached:
            self.call_later(self._show_fetched_type)

    def _show_fetched_type(self) -> None:
        self._keep_typing()
        if self.key in TYPE_KEYS.values() and not self._shown:
            self._show_entry(self.draft.texts()[self.key])
        self.redraw()


def _is_at_fault(key: str, problems: dict[str, str]) -> bool:
    """A problem with a whole reward is shown at its weight, and one with a whole table at the setting it names."""
    table, _, name = key.rpartition(".")
    return key in problems or (table in problems and (name == "weight" or f"`{name}`" in problems[table]))


class SettingsEditor(Form):
    """Of a run's settings, those that can change while it goes on are edited here."""

    heading = "Live settings · {name}"

    def __init__(self, run: FollowedRun) -> None:
        super().__init__(run.session.name, Draft(run.settings), run.session)
        self._run = run

    def action_apply(self) -> None:
        if self.is_ready():
            self.submit(self._run)
