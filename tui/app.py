"""The app: its keys, and the session they act on."""

from collections.abc import Iterable
from functools import partial

from textual.app import App, SystemCommand
from textual.binding import Binding
from textual.screen import Screen

from engine.errors import InputError
from engine.events import Event, Notice, Printed
from engine.settings.loading import load_settings
from presets import Preset, all_presets
from sessions.home import unused_folder
from sessions.messages import Checkpoint, Command, EditAnswered, Pause, Resume, StatusChanged, Step, Stop
from sessions.session import RunState, Session
from sessions.writer import create_session, discard_if_unstarted
from tui.editors.dialog import EditDialog
from tui.editors.rewards import RewardEditor
from tui.editors.settings import SettingsEditor
from tui.followed_run import FollowedRun
from tui.help import HelpScreen
from tui.library.pane import Entry, LibraryPane
from tui.workbench import Workbench

_SECONDS_BETWEEN_FRAMES = 0.1
_RUN_ACTIONS = ("pause", "resume", "step", "rewards", "settings", "checkpoint", "library")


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
        Binding("question_mark", "help", "help"),
        Binding("q", "quit", "quit"),
        Binding("ctrl+c", "quit", show=False),
    ]

    def __init__(self, session: Session | None = None, train: bool = False, is_new: bool = False) -> None:
        """`is_new` says that the command line has just made the session, and is where a failure to load it belongs."""
        super().__init__()
        self.animation_level = "none"  # Every frame of one would cross the SSH link.
        self.followed: FollowedRun | None = None
        self._first = session, train
        self._made_by_command = session if is_new else None
        self._made_here: Session | None = None
        self._is_leaving = False
        self._next: tuple[Entry, bool] | None = None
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
        self.set_interval(_SECONDS_BETWEEN_FRAMES, self._frame)

    def leave(self, reason: str) -> None:
        """Save, then exit. The saving does not depend on the screen, so a signal handler can call this."""
        self._is_leaving = True
        if self.followed:
            self.followed.send(Stop(reason))

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if action not in _RUN_ACTIONS:
            return True
        run = self.followed
        if run is None or (run.is_training and not run.has_runner and action != "library"):
            return False
        if action in ("resume", "step") and run.status.state is RunState.FINISHED:
            return False
        return {"pause": run.is_training, "resume": not run.is_training, "checkpoint": run.has_runner}.get(action, True)

    def get_system_commands(self, screen: Screen[object]) -> Iterable[SystemCommand]:
        commands = {
            "pause": ("Pause", "Hold between tokens, and save."),
            "resume": ("Resume", "Carry on training."),
            "step": ("Step", "Train one step, then pause."),
            "rewards": ("Edit rewards", "Change reward code and weights."),
            "settings": ("Edit settings", "Change the learning rate, temperature and more."),
            "checkpoint": ("Save a checkpoint", "Of the last whole step."),
            "library": ("Presets and sessions", "Show or hide the list."),
            "next_curves": ("Next curves", "Page through the curves."),
            "zoom": ("Zoom", "Let the pane in focus fill the screen, or put it back."),
            "help": ("Help", "The keys, and how to read the panes."),
            "change_theme": ("Theme", "Change the colours."),
            "quit": ("Quit", "Save and leave."),
        }
        for action, (title, meaning) in commands.items():
            if self.check_action(action, ()) and (screen is self.workbench or action == "quit"):
                yield SystemCommand(title, meaning, partial(self.run_action, action))
        for preset in all_presets() if screen is self.workbench else []:
            yield SystemCommand(f"Start {preset.name}", preset.summary, partial(self._choose, preset, True))

    def action_pause(self) -> None:
        self._send(Pause())

    def action_resume(self) -> None:
        self._send(Resume())

    def action_step(self) -> None:
        self._send(Step())

    def action_checkpoint(self) -> None:
        self._send(Checkpoint())

    def action_rewards(self) -> None:
        if self.followed:
            self.push_screen(RewardEditor(self.followed))

    def action_settings(self) -> None:
        if self.followed:
            self.push_screen(SettingsEditor(self.followed))

    def action_library(self) -> None:
        self.workbench.browse(not self.workbench.has_class("browsing"))

    def action_next_curves(self) -> None:
        self.workbench.curves.action_page(1)

    def action_zoom(self) -> None:
        self.workbench.toggle_zoom()

    def action_help(self) -> None:
        self.push_screen(HelpScreen())

    async def action_quit(self) -> None:
        self._announce("Saving…")
        self.leave("quit")

    def on_library_pane_chosen(self, chosen: LibraryPane.Chosen) -> None:
        self._choose(chosen.entry, chosen.train)

    def _choose(self, entry: Entry, train: bool) -> None:
        run = self.followed
        if run and isinstance(entry, Session) and entry.folder == run.session.folder:
            self.workbench.browse(False)
            if train and self.check_action("resume", ()):
                self._send(Resume())
        elif run and run.is_training and run.has_runner:
            self._announce(f"{run.session.name} is training. Pause it with space, then choose again.")
        else:
            self._send(Stop("left for another session"))
            self._next = entry, train

    def _open(self, entry: Entry, train: bool) -> None:
        try:
            if isinstance(entry, Preset):
                entry = self._made_here = create_session(load_settings(entry.path), unused_folder(entry.name))
            self.followed = FollowedRun(entry)
        except (InputError, OSError) as error:
            self._announce(str(error))
            return
        self._said.clear()
        self.workbench.show(self.followed)
        self.workbench.browse(False)
        self.workbench.library.highlight(entry)
        if train and self.check_action("resume", ()):
            self._send(Resume())

    def _frame(self) -> None:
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
            self._is_leaving |= run.session is self._made_by_command
            if run.session is self._made_here and discard_if_unstarted(run.session):
                self._go_back_to_library(str(run.load_error))
        run = self.followed
        self.workbench.show(run)
        if self._bindings_for != (bindings_for := run and (run.status.state, run.has_runner)):
            self._bindings_for = bindings_for
            self.workbench.refresh_bindings()

    def _go_back_to_library(self, error: str) -> None:
        self.followed = None
        self.workbench.browse(True)
        self._announce(error)
        self.workbench.call_after_refresh(self.workbench.preview.show_error, error)

    def _react(self, event: Event) -> None:
        match event:
            case EditAnswered(accepted, text):
                dialog = next((screen for screen in self.screen_stack if isinstance(screen, EditDialog)), None)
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
