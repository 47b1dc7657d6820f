"""The app: its keys, and the session they act on."""

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path

from textual import events
from textual.actions import parse as parse_action
from textual.app import App, SystemCommand
from textual.binding import Binding
from textual.screen import Screen
from textual.widgets import Input, TextArea

from engine.core.errors import InputError
from engine.core.events import Event, Notice, Printed
from engine.settings import Settings
from presets import Preset, all_presets, is_bundled
from sessions.editing.earlier_runs import load_run_settings
from sessions.formatting.wording import describe_evaluation
from sessions.link import messages
from sessions.link.messages import Command, EditAnswered, Evaluated, StatusChanged, Stop
from sessions.store.home import family_of
from sessions.store.session import RunState, Session
from sessions.store.sweep import Run, Sweep
from tui.compare.screen import CompareScreen
from tui.editors.dialog import Dialog
from tui.followed_run import FollowedRun
from tui.form.draft import Draft
from tui.form.from_data import FromData
from tui.form.new_run import NewRunForm
from tui.form.screen import SettingsEditor
from tui.form.tasks import TaskPicker
from tui.history import NO_PASS_AT_1
from tui.library.pane import LibraryPane
from tui.library.preview import Start
from tui.repair.tools import Tools
from tui.shell.help import COMMANDS, HelpScreen
from tui.shell.open_runs import NewRun, OpenRuns
from tui.shell.run_actions import RunActions
from tui.shell.workbench import Workbench
from tui.widgets.asking import Confirm
from tui.widgets.language import LANGUAGES, language, language_of_locale, say, use_language
from tui.widgets.pacing import SECONDS_BETWEEN_FRAMES, FrameBudget, IdleCollector, Pacing, repeat, steady_cursor
from tui.widgets.page import Modal

_RUN_ACTIONS = ("pause", "resume", "step", "settings", "checkpoint", "evaluate", "detach", "library")


class TillerApp(App[None]):
    TITLE = "tiller"
    CSS_PATH = "tiller.tcss"
    BINDINGS = [
        Binding("n", "from_data", show=False),
        Binding("T", "from_task", show=False),
        Binding("space", "pause", "pause"),
        Binding("space", "resume", "resume"),
        Binding("full_stop", "step", "step"),
        Binding("e", "tool('edit_rewards')", "rewards"),
        Binding("s", "settings", "settings"),
        Binding("p", "library", "home"),
        Binding("c", "next_curves", show=False),
        Binding("a", "smooth", show=False),
        Binding("z", "screen.zoom", show=False),
        Binding("ctrl+t", "next_language", show=False, priority=True),
        Binding("slash", "tool('search')", "search"),
        Binding("x", "tool('explain')", "explain"),
        Binding("H", "tool('held_out')", "held-out"),
        Binding("f", "tool('fork')", "fork"),
        Binding("t", "tool('chat')", "chat"),
        Binding("v", "compare", "compare"),
        Binding("exclamation_mark", "tool('diagnose')", "diagnose"),
        Binding("E", "tool('report')", show=False),
        Binding("h", "tool('versions')", show=False),
        Binding("w", "tool('follow_prompt')", show=False),
        Binding("plus", "tool('pin', 0)", show=False),
        Binding("minus", "tool('pin', 1)", show=False),
        Binding("asterisk", "tool('pins')", show=False),
        Binding("r", "redraw", show=False),
        Binding("question_mark", "help", "help"),
        Binding("b", "detach", "detach"),
        Binding("q", "quit", "quit"),
        Binding("ctrl+c", "quit", show=False),
    ]

    def __init__(
        self, session: Run | None = None, train: bool = False, is_new: bool = False, language: str | None = None
    ) -> None:
        """`is_new` says that the command line has just made the session, and is where a failure to load it belongs."""
        super().__init__()
        use_language(language or language_of_locale())
        self.animation_level = "none"  # Every frame of one would cross the SSH link.
        self.runs = OpenRuns(self._announce, self._show_opened)
        self._first = session, train
        self._made_by_command = session if is_new else None
        self._is_leaving = self.is_detaching = self._awaits_evaluation = False
        self._pacing, self._budget, self._collector = Pacing(self), FrameBudget(), IdleCollector()
        self._tools: Tools | None = None
        self._drafts: dict[Path, Draft] = {}
        self._said: set[str] = set()
        self._bindings_for: object = None

    @property
    def followed(self) -> FollowedRun | None:
        return self.runs.followed

    def get_default_screen(self) -> Screen[None]:
        self.workbench = Workbench()
        return self.workbench

    def on_ready(self) -> None:
        session, train = self._first
        if session:
            self.runs.open(session, train)
        self.workbench.browse(not self.followed)
        self._frame()
        repeat(self, SECONDS_BETWEEN_FRAMES, self._frame)

    async def on_event(self, event: events.Event) -> None:
        if isinstance(event, events.Key):
            self._collector.key_pressed()
            if not (event.is_printable or event.is_forwarded) and isinstance(self.focused, Input | TextArea):
                await _has_read_its_keys(self.focused)
        if isinstance(event, events.InputEvent | events.Resize):
            self._budget.user_acted()
        await super().on_event(event)

    def leave(self, reason: str) -> None:
        """Save, then exit. The saving does not depend on the screen, so a signal handler can call this."""
        self.runs.return_to_own()
        self._is_leaving = True
        self._send(Stop(reason))

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        run, is_home = self.followed, self.workbench.is_home
        if action == "manage" or (action == "compare" and is_home):
            return self._subject is not None
        if action in ("compare", "redraw"):
            return bool(run and (action == "compare" or (run.has_rewards and run.writes)))
        if action == "tool":
            is_barred = parameters[0] == "chat" and self.runs.is_busy_elsewhere
            return bool(run and self._tools and self._tools.applies(str(parameters[0])) and not is_barred)
        if action not in _RUN_ACTIONS:
            return True
        if action == "detach" and self.runs.is_busy_elsewhere:
            return True
        if run is None or (run.is_training and not run.has_runner and action != "library"):
            return False
        if action in ("resume", "step") and run.status.state is RunState.FINISHED:
            return False
        needs = {"pause": run.is_training, "resume": not run.is_training, "checkpoint": run.has_runner}
        return (needs | {"detach": run.is_training or run.is_attached}).get(action, True)

    def get_system_commands(self, screen: Screen[object]) -> Iterable[SystemCommand]:
        for action, (title, meaning) in COMMANDS.items():
            name, parameters = parse_action(action)[1:]
            if self.check_action(name, parameters) and (screen is self.workbench or action == "quit"):
                yield SystemCommand(say(title), say(meaning), partial(self.run_action, action))
        for preset in all_presets() if screen is self.workbench else []:
            title = say("Start {name}", name=preset.name)
            yield SystemCommand(title, say(preset.summary), partial(self._set_up, preset))

    def action_pause(self) -> None:
        self._send(messages.Pause())
        self.workbench.message_line.show(self.followed)

    def action_resume(self) -> None:
        self._send(messages.Resume())

    def action_step(self) -> None:
        self._send(messages.Step())

    def action_checkpoint(self) -> None:
        self._send(messages.Checkpoint())

    def action_evaluate(self) -> None:
        self._awaits_evaluation = True
        self._send(messages.Evaluate())

    def action_tool(self, name: str, *arguments: object) -> None:
        with self.workbench.message_line.announcing_errors():
            getattr(self._tools, name)(*arguments)

    def action_manage(self, name: str) -> None:
        with self.workbench.message_line.announcing_errors():
            getattr(RunActions(self, self.workbench, self.runs), name)(self._subject)

    def action_redraw(self) -> None:
        self.workbench.curves.toggle_redrawn()

    def action_settings(self) -> None:
        if self.followed:
            self.push_screen(SettingsEditor(self.followed))

    def action_library(self) -> None:
        self.workbench.browse(not self.workbench.is_home)
        if self.followed and self.workbench.is_home:
            self.workbench.library.runs.highlight(self.followed.session)

    def action_from_data(self) -> None:
        self.push_screen(FromData(), self._open_proposed)

    def action_from_task(self) -> None:
        self.push_screen(TaskPicker(), self._open_proposed)

    def action_compare(self) -> None:
        run, is_home = self.followed, self.workbench.is_home
        with self.workbench.message_line.announcing_errors():
            sessions = family_of(run.session) if run and not is_home else self.workbench.library.to_compare()
            self.push_screen(CompareScreen(sessions))

    def action_next_curves(self) -> None:
        self.workbench.curves.next_page()

    def action_smooth(self) -> None:
        self.workbench.curves.next_smoothing()

    def action_next_language(self) -> None:
        use_language(LANGUAGES[1 - LANGUAGES.index(language())])
        self.workbench.relist()  # The other panes are redrawn with each frame.
        for screen in self.screen_stack:
            if isinstance(screen, Modal):
                screen.change_language()
            screen.refresh_bindings()

    def action_help(self) -> None:
        self.push_screen(HelpScreen())

    async def action_quit(self) -> None:
        def decide(answer: str | None) -> None:
            if answer == "b":
                self.action_detach()
            elif answer:
                self._send(Stop("quit"))
                self._save_and_quit()

        run = self.followed
        if not (run and run.is_attached) or run.status.state is RunState.FINISHED:
            self._save_and_quit()
        elif not isinstance(self.screen, Confirm):
            answers = {"y / q": say("stop it, and quit"), "b": say("leave it going, and quit")}
            asked = say("{name} is going in another process.", name=run.session.name)
            self.push_screen(Confirm(asked, answers), decide)

    def action_detach(self) -> None:
        self.runs.return_to_own()
        if self.followed and self.followed.is_attached:
            self.followed.close()
        else:
            self.is_detaching = True
            self._announce(say("Saving…"))
        self.leave("detached")

    async def on_library_pane_chosen(self, chosen: LibraryPane.Chosen) -> None:
        if isinstance(chosen.entry, Start):
            await self.run_action(chosen.entry.action)
        elif isinstance(chosen.entry, Preset):
            self._set_up(chosen.entry)
        elif chosen.entry:
            self.runs.choose(chosen.entry, chosen.train)

    @property
    def _subject(self) -> Run | None:
        """The run that a run action is about."""
        entry = self.workbench.library.entry if self.workbench.is_home else self.followed and self.followed.session
        return entry if isinstance(entry, Session | Sweep) else None

    def _save_and_quit(self) -> None:
        self._announce(say("Saving…"))
        self.leave("quit")

    def _set_up(self, preset: Preset) -> None:
        with self.workbench.message_line.announcing_errors():
            self._open_form(preset.path, load_run_settings(preset.path), is_proven=is_bundled(preset.path))

    def _open_proposed(self, found: tuple[Path, Settings] | None) -> None:
        if found:
            self._open_form(*found, is_proven=False)

    def _open_form(self, source: Path, settings: Settings, is_proven: bool) -> None:
        """What was typed stays for as long as the app does, so a run that fails to load can be mended."""
        if source not in self._drafts or self._drafts[source].start != settings:
            self._drafts[source] = Draft(settings, takes_name=True)

        def make(new: NewRun, train: bool) -> None:
            if train:
                self.runs.choose(new, train=True)
                return
            with self.workbench.message_line.announcing_errors():
                made = new.create()
                self.workbench.browse(True)
                self.workbench.library.runs.highlight(made)
                self._announce(say("{name} is ready. Mark runs with m, and queue them with Q.", name=made.name))

        self.push_screen(NewRunForm(source.stem, self._drafts[source], make, is_proven))

    def _show_opened(self, run: FollowedRun | None) -> None:
        """With no run, home stays up if it is."""
        if (followed := self.followed) and not (self._tools and self._tools.run is followed):
            self._tools = Tools(self, self.workbench, followed, partial(self.runs.leave_for, train=True))
            self._said.clear()
        if run or not followed:
            self.workbench.browse(not followed)
        self.workbench.show(followed, self.runs.hidden)

    def _frame(self) -> None:
        self._pacing.look()
        self._collector.look()
        is_training = bool(self.followed and self.followed.is_training and not (self._is_leaving or self.is_headless))
        if not self._budget.allows_a_frame(is_training):
            return
        steady_cursor(self.focused)
        try:
            self._catch_up()
        except (InputError, OSError) as error:  # The folder was removed or damaged under the app.
            self._go_back_to_library(str(error))
        if not self._is_leaving:
            self.runs.open_next()
        elif not self.runs.has_runner:
            self.exit()

    def _catch_up(self) -> None:
        run = self.followed
        for event in run.refresh() if run else []:
            self._react(event)
        if not self._is_leaving:
            modals = [screen for screen in self.screen_stack if isinstance(screen, Modal)]
            self.runs.go_on_with_sweeps(any(screen.is_about_the_run for screen in modals))
        if run and (failed := self.runs.never_started()):
            self._is_leaving |= failed is self._made_by_command
            if self.runs.discard_if_made_here(failed):
                self._go_back_to_library(str(run.load_error))
        run = self.followed
        self.workbench.show(run, self.runs.hidden)
        bindings_for = run and (run.status.state, run.has_runner), self.runs.is_busy_elsewhere
        if bindings_for != self._bindings_for:
            self._bindings_for = bindings_for
            self.workbench.refresh_bindings()

    def _go_back_to_library(self, error: str) -> None:
        self.runs.drop_what_is_gone()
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
            case Evaluated(figures) if self._awaits_evaluation:
                self._awaits_evaluation = False
                self._announce(f"{say('step {step}', step=figures['step'])}  {describe_evaluation(figures, say)}")
            case Evaluated({"success": None}):
                self._announce_once(say(NO_PASS_AT_1))
            case Notice(text):
                self._announce_once(text)
            case Printed(reward):
                said = say("{reward} printed something. It is in the session's rewards.log.", reward=reward)
                self._announce_once(said)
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


async def _has_read_its_keys(entry: Input | TextArea) -> None:
    """Keys arrive in bursts over SSH, and a priority binding would act before those ahead of it were typed in."""
    has_read = asyncio.Event()
    entry.call_later(has_read.set)
    with suppress(TimeoutError):  # It may be closing.
        await asyncio.wait_for(has_read.wait(), 1)
