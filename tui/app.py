"""The app: its keys, and the session they act on."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from textual import events
from textual.actions import parse as parse_action
from textual.app import App, SystemCommand
from textual.binding import Binding
from textual.screen import Screen

from engine.core.errors import InputError
from engine.core.events import Event, Notice, Printed
from engine.settings import Settings
from engine.settings.loading import load_settings
from presets import Preset, all_presets
from sessions.editing.starting import create_run, discard_unstarted_run
from sessions.link.messages import Checkpoint, Command, EditAnswered, Pause, Resume, StatusChanged, Step, Stop
from sessions.store.home import family_of, unused_folder
from sessions.store.session import RunState, Session
from sessions.store.sweep import Run, Sweep
from tui.compare.screen import CompareScreen
from tui.editors.dialog import Dialog
from tui.followed_run import FollowedRun
from tui.form.draft import Draft
from tui.form.live_settings import SettingsEditor
from tui.form.new_run import NewRunForm
from tui.library.pane import Entry, LibraryPane
from tui.repair.tools import Tools
from tui.rollouts.inspector import Inspector
from tui.shell.collecting import IdleCollector
from tui.shell.help import COMMANDS, HelpScreen
from tui.shell.workbench import Workbench
from tui.widgets.language import LANGUAGES, language, language_of_locale, say, use_language
from tui.widgets.pacing import SECONDS_BETWEEN_FRAMES, Pacing, repeat, steady_cursor
from tui.widgets.page import Page

_RUN_ACTIONS = ("pause", "resume", "step", "rewards", "settings", "checkpoint", "detach", "library")


@dataclass(frozen=True)
class NewRun:
    name: str
    settings: Settings


class TillerApp(App[None]):
    TITLE = "tiller"
    CSS_PATH = "tiller.tcss"
    BINDINGS = [
        Binding("space", "pause", "pause"),
        Binding("space", "resume", "resume"),
        Binding("full_stop", "step", "step"),
        Binding("e", "rewards", "rewards"),
        Binding("s", "settings", "settings"),
        Binding("p", "library", "presets"),
        Binding("c", "next_curves", show=False),
        Binding("z", "zoom", show=False),
        Binding("ctrl+t", "next_language", show=False, priority=True),
        Binding("question_mark", "help", "help"),
        Binding("q", "quit", "quit"),
        Binding("b", "detach", "detach"),
        Binding("slash", "tool('search')", "search"),
        Binding("f", "tool('fork')", "fork"),
        Binding("t", "tool('try_model')", "try"),
        Binding("v", "compare", "compare"),
        Binding("exclamation_mark", "tool('diagnose')", "diagnose"),
        Binding("h", "tool('versions')", show=False),
        Binding("w", "tool('follow_prompt')", show=False),
        Binding("r", "redraw", show=False),
        Binding("ctrl+c", "quit", show=False),
    ]

    def __init__(
        self, session: Run | None = None, train: bool = False, is_new: bool = False, language: str | None = None
    ) -> None:
        """`is_new` says that the command line has just made the session, and is where a failure to load it belongs."""
        super().__init__()
        use_language(language or language_of_locale())
        self.animation_level = "none"  # Every frame of one would cross the SSH link.
        self.followed: FollowedRun | None = None
        self._first = session, train
        self._made_by_command = session if is_new else None
        self._made_here: Run | None = None
        # What the followed session was opened as. A sweep goes on to its next session.
        self.opened: Run | None = None
        self._finish_seen: tuple[FollowedRun, int] | None = None
        self._is_leaving = self.is_detaching = False
        self._pacing, self._collector = Pacing(self), IdleCollector()
        self._next: tuple[Run | NewRun, bool] | None = None
        self._drafts: dict[Path, Draft] = {}
        self._said: set[str] = set()
        self._bindings_for: object = None

    def get_default_screen(self) -> Screen[None]:
        self.workbench = Workbench()
        return self.workbench

    def on_ready(self) -> None:
        session, train = self._first
        self.workbench.browse(True)
        if session:
            self._open(session, train)
        self._frame()
        repeat(self, SECONDS_BETWEEN_FRAMES, self._frame)

    async def on_event(self, event: events.Event) -> None:
        if isinstance(event, events.Key):
            self._collector.key_pressed()
        await super().on_event(event)

    def leave(self, reason: str) -> None:
        """Save, then exit. The saving does not depend on the screen, so a signal handler can call this."""
        self._is_leaving = True
        if self.followed:
            self.followed.send(Stop(reason))

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if action == "compare" and self.workbench.has_class("browsing"):
            return isinstance(self.workbench.library.entry, Session | Sweep)
        if action in ("compare", "redraw"):
            return bool(self.followed and (action == "compare" or (self.followed.has_rewards and self.followed.writes)))
        if action == "tool":
            return bool(self.followed and self._tools.offers(str(parameters[0])))
        if action not in _RUN_ACTIONS:
            return True
        run = self.followed
        if run is None or (run.is_training and not run.has_runner and action != "library"):
            return False
        if action in ("resume", "step") and run.status.state is RunState.FINISHED:
            return False
        if action == "rewards":
            return run.has_rewards
        needs = {"pause": run.is_training, "resume": not run.is_training, "checkpoint": run.has_runner}
        return (needs | {"detach": run.is_training or run.is_attached}).get(action, True)

    def get_system_commands(self, screen: Screen[object]) -> Iterable[SystemCommand]:
        for action, (title, meaning) in COMMANDS.items():
            name, parameters = parse_action(action)[1:]
            if self.check_action(name, parameters) and (screen is self.workbench or action == "quit"):
                yield SystemCommand(say(title), say(meaning), partial(self.run_action, action))
        for preset in all_presets() if screen is self.workbench else []:
            yield SystemCommand(
                say("Start {name}", name=preset.name), preset.summary, partial(self._choose, preset, True)
            )

    def action_pause(self) -> None:
        self._send(Pause())
        self.workbench.message_line.show(self.followed)

    def action_resume(self) -> None:
        self._send(Resume())

    def action_step(self) -> None:
        self._send(Step())

    def action_checkpoint(self) -> None:
        self._send(Checkpoint())

    def action_rewards(self) -> None:
        self.action_tool("edit_rewards")

    def action_tool(self, name: str) -> None:
        try:
            getattr(self._tools, name)()
        except (InputError, OSError) as error:
            self._announce(str(error))

    def action_redraw(self) -> None:
        self.workbench.curves.toggle_redrawn()

    def action_settings(self) -> None:
        if self.followed:
            self.push_screen(SettingsEditor(self.followed))

    def action_library(self) -> None:
        self.workbench.browse(not self.workbench.has_class("browsing"))

    def action_compare(self) -> None:
        run, is_browsing = self.followed, self.workbench.has_class("browsing")
        try:
            sessions = family_of(run.session) if run and not is_browsing else self.workbench.library.to_compare()
            self.push_screen(CompareScreen(sessions))
        except (InputError, OSError) as error:
            self._announce(str(error))

    def action_next_curves(self) -> None:
        self.workbench.curves.action_page(1)

    def action_zoom(self) -> None:
        self.workbench.toggle_zoom()

    def action_next_language(self) -> None:
        use_language(LANGUAGES[1 - LANGUAGES.index(language())])
        self.workbench.change_language()
        for screen in self.screen_stack:
            if isinstance(screen, Dialog):
                screen.change_language()
            elif isinstance(screen, HelpScreen | Inspector):
                screen.refresh(recompose=True)
            elif isinstance(screen, CompareScreen):
                screen.catch_up()
            screen.refresh_bindings()

    def action_help(self) -> None:
        self.push_screen(HelpScreen())

    async def action_quit(self) -> None:
        self._announce(say("Saving…"))
        self.leave("quit")

    def action_detach(self) -> None:
        if self.followed and self.followed.is_attached:
            self.followed.close()
        else:
            self.is_detaching = True
            self._announce(say("Saving…"))
        self.leave("detached")

    def on_library_pane_chosen(self, chosen: LibraryPane.Chosen) -> None:
        self._choose(chosen.entry, chosen.train)

    def _choose(self, entry: Entry, train: bool) -> None:
        run = self.followed
        if (
            run
            and self.opened
            and not isinstance(entry, Preset)
            and entry.folder in (run.session.folder, self.opened.folder)
        ):
            self.workbench.browse(False)
            run.attaches |= train
            if train and self.check_action("resume", ()):
                self._send(Resume())
        elif run and run.is_training and run.has_runner and not run.is_attached:
            self._announce(say("{name} is training. Pause it with space, then choose again.", name=run.session.name))
        elif isinstance(entry, Preset):
            self._set_up(entry)
        else:
            self._leave_for(entry, train)

    def _set_up(self, preset: Preset) -> None:
        """What was typed stays for as long as the app does, so a run that fails to load can be mended."""
        try:
            settings = load_settings(preset.path)
        except InputError as error:
            self._announce(str(error))
            return
        if preset.path not in self._drafts or self._drafts[preset.path].start != settings:
            self._drafts[preset.path] = Draft(settings)
        draft = self._drafts[preset.path]
        self.push_screen(
            NewRunForm(preset.name, draft, lambda chosen: self._leave_for(NewRun(preset.name, chosen), True))
        )

    def _leave_for(self, entry: Run | NewRun, train: bool) -> None:
        if self.followed and self.followed.is_attached:
            self.followed.close()
        else:
            self._send(Stop("left for another session"))
        self._next = entry, train

    def _open(self, entry: Run | NewRun, train: bool) -> None:
        # The process that has a sweep starts its next run itself.
        is_led_elsewhere = bool(self.followed and self.followed.was_attached and entry is self.opened)
        try:
            if isinstance(entry, NewRun):
                entry = self._made_here = create_run(entry.settings, unused_folder(entry.name))
            self.followed = FollowedRun(entry.current if isinstance(entry, Sweep) else entry, attaches=train)
            self.opened = entry
        except (InputError, OSError) as error:
            self._announce(str(error))
            return
        self._tools = Tools(self, self.workbench, self.followed, partial(self._leave_for, train=True))
        self._said.clear()
        self.workbench.show(self.followed)
        self.workbench.browse(False)
        self.workbench.library.highlight(self.followed.session)
        if train and not is_led_elsewhere and self.check_action("resume", ()):
            self._send(Resume())

    def _frame(self) -> None:
        self._pacing.look()
        self._collector.look()
        steady_cursor(self.focused)
        try:
            self._catch_up()
        except (InputError, OSError) as error:  # The folder was removed or damaged under the app.
            if self.followed:
                self.followed.close()
            self._go_back_to_library(str(error))
        run = self.followed
        if not (run and run.has_runner):
            if self._is_leaving:
                self.exit()
            elif self._next:
                (entry, train), self._next = self._next, None
                self._open(entry, train)

    def _catch_up(self) -> None:
        run = self.followed
        for event in run.refresh() if run else []:
            self._react(event)
        if run and isinstance(run.load_error, InputError):
            self._is_leaving |= self.opened is self._made_by_command
            if self._made_here and self.opened is self._made_here and discard_unstarted_run(self._made_here):
                self._go_back_to_library(str(run.load_error))
        run = self.followed
        if run and run.status.state is RunState.FINISHED:
            self._go_on_with_sweep(run)
        self.workbench.show(run)
        if self._bindings_for != (bindings_for := run and (run.status.state, run.has_runner)):
            self._bindings_for = bindings_for
            self.workbench.refresh_bindings()

    def _go_on_with_sweep(self, run: FollowedRun) -> None:
        """Not from under a screen that is about this session."""
        is_editing = any(isinstance(screen, Dialog | Page) for screen in self.screen_stack)
        if not isinstance(self.opened, Sweep) or self._next or is_editing or self._finish_seen == (run, run.steps_done):
            return
        self._finish_seen = run, run.steps_done
        if self.opened.unfinished:
            self._leave_for(self.opened, train=run.has_run)
        else:
            self._announce(say("Every run of the sweep is finished. Press v to compare them."))

    def _go_back_to_library(self, error: str) -> None:
        self.followed = None
        while len(self.screen_stack) > 1:  # Each is about the session that is gone.
            self.pop_screen()
        self.workbench.browse(True)
        self._announce(error)
        self.workbench.preview.show_error(error)
        self.workbench.preview.holds_error = True

    def _react(self, event: Event) -> None:
        match event:
            case EditAnswered(accepted, text):
                dialog = next((screen for screen in self.screen_stack if isinstance(screen, Dialog)), None)
                if dialog:
                    dialog.take_answer(event)
                if accepted or not dialog:
                    self._announce(text)
            case Notice(text):
                self._announce_once(text)
            case Printed(reward):
                self._announce_once(f"{reward} printed something. It is in the session's rewards.log.")
            case StatusChanged():
                self.workbench.relist()

    def _send(self, command: Command) -> None:
        if self.followed:
            self.followed.send(command)

    def _announce(self, text: str) -> None:
        self.workbench.message_line.announce(text)

    def _announce_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self._announce(text)
