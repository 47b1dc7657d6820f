"""Renaming, noting, removing, pausing, stopping and queueing runs."""

from collections.abc import Callable

from textual.app import App

from engine.core.errors import InputError, explain
from sessions.compare.summary import size_of
from sessions.editing.housekeeping import check_not_live, dependants_of, named_folder, remove_run, rename_run, set_note
from sessions.formatting.wording import describe_size
from sessions.link.attaching import live_session, steer
from sessions.link.messages import Pause, Resume, Stop
from sessions.running.background import relaunch
from sessions.store.session import RunState, Session
from sessions.store.sweep import Run, sessions_of
from tui.shell.open_runs import OpenRuns
from tui.shell.workbench import Workbench
from tui.widgets.asking import AskForText, Confirm
from tui.widgets.language import say


class RunActions:
    """Each acts on the run that it is given."""

    def __init__(self, app: App[None], workbench: Workbench, runs: OpenRuns) -> None:
        self._app, self._workbench, self._runs = app, workbench, runs

    def rename(self, run: Run) -> None:
        def take(name: str) -> None:
            if name == run.folder.name:
                return
            named_folder(name, run.folder.parent, run)
            reopen, dependants, renamed = self._runs.let_go_of(run), dependants_of(run), run
            try:
                renamed = rename_run(run, name)
            finally:
                reopen(renamed)
            self._done(say("Renamed to {name}.", name=renamed.name) + _warning(dependants))
            self._workbench.library.runs.highlight(renamed)

        self._app.push_screen(AskForText(say("New name of {name}", name=run.name), run.folder.name, take))

    def note(self, run: Run) -> None:
        def take(text: str) -> None:
            set_note(run, text.replace("↵", "\n"))
            self._workbench.relist()

        self._app.push_screen(AskForText(say("Note on {name}", name=run.name), run.note, take))

    def remove(self, run: Run) -> None:
        def decide(answer: str | None) -> None:
            with self._workbench.message_line.announcing_errors():
                if answer:
                    check_not_live(run, "remove")
                    self._runs.let_go_of(run)(None)
                    remove_run(run)
                    self._done(say("Removed {name}.", name=run.name))

        if live_session(run):
            raise InputError(say("{name} is live. Stop it with X first.", name=run.name))
        asked = say("Delete {name} ({size}) for good?", name=run.name, size=describe_size(size_of(run.folder)))
        self._app.push_screen(Confirm(asked + _warning(dependants_of(run)), {"y": say("delete it")}), decide)

    def pause(self, run: Run) -> None:
        """One that is paused goes on."""
        is_paused = (live := live_session(run)) and live.status().state is RunState.PAUSED
        self._in_background(lambda: steer(run, Resume() if is_paused else Pause()), "")

    def stop(self, run: Run) -> None:
        stopped = say("{name} is saved and stopped.", name=run.name)
        self._in_background(lambda: steer(run, Stop("stopped from the list")), stopped)

    def queue(self, run: Run) -> None:
        """The marked runs, or else this one, in turn and in the background."""
        chosen = self._workbench.library.runs.marked_runs or [run]
        states = {each: {session.status().state for session in sessions_of(each)} for each in chosen}
        waiting = [each for each in chosen if states[each] != {RunState.FINISHED} and not live_session(each)]
        if not waiting:
            raise InputError(say("There is nothing to queue. Mark runs that are neither live nor finished, with m."))
        self._workbench.library.runs.marked.clear()
        names = ", ".join(each.name for each in waiting)
        self._in_background(lambda: relaunch(*waiting), say("Training in the background: {names}.", names=names))

    def _in_background(self, work: Callable[[], object], said: str) -> None:
        def working() -> None:
            try:
                work()
                self._app.call_later(self._done, said)
            except Exception as error:
                self._app.call_later(self._done, explain(error))

        self._app.run_worker(working, thread=True)

    def _done(self, said: str) -> None:
        if said:
            self._workbench.message_line.announce(said)
        self._workbench.relist()


def _warning(dependants: list[tuple[Session, str]]) -> str:
    sentences = [say("{name} loads {key} from its folder.", name=each.name, key=key) for each, key in dependants]
    return " ".join(["", *sentences])
