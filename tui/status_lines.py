"""The line above the panes, which says where the run is, and the one below, which says what matters now."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.cells import cell_len
from rich.text import Text
from textual.widgets import Static

from engine.core.errors import InputError
from engine.core.events import STEP_PHASES
from sessions.diagnoses.findings import SENTENCES, STUCK
from sessions.editing.outside_edits import changed_originals, changed_working_copy
from sessions.formatting.wording import duration, one_line, printable, remark_on_step
from sessions.store.session import CUT_OFF, RunState
from tui.followed_run import FollowedRun
from tui.history import pass_at_1_of
from tui.widgets.language import say

STATE_MARKS = {
    RunState.READY: ("○", ""),
    RunState.TRAINING: ("●", "green"),
    RunState.PAUSED: ("‖", "yellow"),
    RunState.STOPPED: ("■", ""),
    RunState.FINISHED: ("✓", "green"),
    RunState.FAILED: ("✗", "red"),
    RunState.CRASHED: ("✗", "red"),
}
_HINTS = {
    RunState.READY: "Press space to train.",
    RunState.PAUSED: "Paused. Space carries on, . takes one step, s changes settings.",
    RunState.STOPPED: "Saved. Press space to carry on from here.",
    RunState.FINISHED: "Finished. To train further, press s and raise train.steps.",
    RunState.CRASHED: "Its process died. Press space to carry on from the last checkpoint.",
}
# By whether there are runs.
_AT_HOME = {
    False: "Choose with ↑ and ↓, and press enter. addition needs no download.",
    True: "P pauses a live run, X stops it, D deletes one, and Q queues the marked ones.",
}
_ACTIVITIES = {"environment": "waiting for the environment"}
_ANNOUNCEMENT_SECONDS = 8.0
_SECONDS_BETWEEN_FILE_CHECKS = 1.0
# Below this, the phases of a step would only flicker.
_SLOW_STEP_SECONDS = 1.0
_BAR_WIDTH = 12


class _Line(Static):
    _lines: int | None = None

    def set_text(self, text: Text) -> None:
        """Only a change is drawn, which matters over a slow link."""
        if text != self.content:
            self.update(text, layout=(lines := self._lines_of(text)) is None or lines != self._lines)
            self._lines = lines

    def _lines_of(self, text: Text) -> int | None:
        """None if it may wrap. Laying the screen out again costs more than drawing it."""
        lines = text.plain.split("\n")
        return len(lines) if max(map(cell_len, lines)) < self.size.width and "\t" not in text.plain else None


class StatusLine(_Line):
    def show(self, run: FollowedRun | None, hidden: FollowedRun | None) -> None:
        if run is None:
            about = _elsewhere(hidden) if hidden else say("a workbench for training on MLX")
            self.set_text(Text.assemble((" tiller", "bold"), f"  {about}"))
            return
        steps, seconds = run.settings.train.steps, run.seconds_per_step
        mark, colour = STATE_MARKS[run.status.state]
        name = Text(one_line(run.session.name), "bold")
        name.truncate(max(12, self.size.width - 58), overflow="ellipsis")
        line = Text.assemble((" tiller ", "bold") if self.size.width >= 100 else "", " ", name, "  ")
        line.append(f"{mark} {say(run.status.state)}", f"bold {colour}")
        line.append("  " + say("step {step}", step=f"{run.steps_done}/{steps}"))
        if run.is_attached or (run.is_training and not run.has_runner):
            line.append("  ").append(f" {say('attached' if run.is_attached else 'watching')} ", "bold reverse")
        # In order of importance, for as long as there is room.
        version = say("rewards v{version}", version=run.revision.reward_version)
        extras = [_elsewhere(hidden)] if hidden else []
        extras.append(version if run.settings.reward_names else run.settings.method.name)
        if seconds:
            extras.append(say("{seconds} s/step", seconds=f"{seconds:.{2 if seconds < 1 else 1}f}"))
        if seconds and run.is_training:
            evaluating = run.seconds_per_evaluation * run.settings.train.evaluations_from(run.steps_done + 1)
            extras.append(say("{time} left", time=duration((steps - run.steps_done) * seconds + evaluating)))
        if run.peak_memory_bytes >= 1e8:
            extras.append(f"{run.peak_memory_bytes / 1e9:.1f} GB")
        if passed := pass_at_1_of(run.last_evaluation or {}):
            extras.append(passed)
        for extra in extras:
            if line.cell_len + cell_len(extra) + 2 <= self.size.width:
                line.append(f"  {extra}")
        self.set_text(line)


def _elsewhere(hidden: FollowedRun) -> str:
    place = f"{hidden.steps_done}/{hidden.settings.train.steps}"
    return f"[{STATE_MARKS[hidden.status.state][0]} {one_line(hidden.session.name[-20:])} {place}]"


class MessageLine(_Line):
    def __init__(self) -> None:
        super().__init__()
        self._announcement, self._announced_until = "", 0.0
        self._changed_files: list[str] = []
        self._next_file_check = 0.0

    def announce(self, text: str) -> None:
        self._announcement, self._announced_until = text, time.monotonic() + _ANNOUNCEMENT_SECONDS
        self._next_file_check = 0.0

    @contextmanager
    def announcing_errors(self) -> Iterator[None]:
        try:
            yield
        except (InputError, OSError) as error:
            self.announce(str(error))

    def show(self, run: FollowedRun | None, has_runs: bool = False) -> None:
        if run and time.monotonic() >= self._next_file_check:
            self._next_file_check = time.monotonic() + _SECONDS_BETWEEN_FILE_CHECKS
            edits = changed_originals(run.session), changed_working_copy(run.session)
            self._changed_files = [path.name for edit in edits for path in edit.paths]
        lines, is_told = [], False
        if run and run.status.reason not in ("", CUT_OFF) and run.status.state in (RunState.PAUSED, RunState.FAILED):
            is_paused = run.status.state is RunState.PAUSED
            advice = say("Mend it with e or s, then press space.") if is_paused else say("Space tries again.")
            reason = run.status.reason
            if reason.startswith(SENTENCES[STUCK][0]) and run.findings and run.findings[0].name == STUCK:
                reason, is_told = " ".join(run.findings[0].sentences(say)), True
                advice = say("Space goes on all the same.")
            lines.append(Text.assemble((printable(reason), "bold red"), f" {advice}"))
        elif time.monotonic() < self._announced_until:
            lines.append(Text(printable(say(self._announcement)), "bold"))
        if run and self._changed_files:
            files = one_line(", ".join(self._changed_files))
            advice = say("{files} changed on disk. Press e to review and apply it.", files=files)
            lines.append(Text(advice, "bold yellow"))
        is_busy = run and run.has_runner and ((run.progress.is_loading and run.is_training) or run.being_evaluated)
        if is_busy or not lines:
            lines.append(_situation(run) if run else Text(say(_AT_HOME[has_runs])))
        if run and run.findings and not is_told:
            more = f" (+{len(run.findings) - 1})" if len(run.findings) > 1 else ""
            lines.append(Text(f"{run.findings[0].sentences(say)[0]}{more} {say('Press ! for why.')}", "bold yellow"))
        self.set_text(Text("\n").join(filter(None, lines)))


def _situation(run: FollowedRun) -> Text:
    if not run.is_training and not run.being_evaluated:
        return Text(say(_HINTS.get(run.status.state, "")))
    if not run.has_runner:
        return Text(say("Watching a run in another process. `tiller resume` takes control of it."))
    if run.wants_pause and run.is_training:
        return Text(say("Pausing at the next token or micro-batch…"), "bold")
    progress, line = run.progress, Text(no_wrap=True, overflow="ellipsis")
    is_quick = (run.seconds_per_step or _SLOW_STEP_SECONDS) < _SLOW_STEP_SECONDS
    if progress.activity and not (is_quick and progress.activity in STEP_PHASES):
        line.append(one_line(say(_ACTIVITIES.get(progress.activity, progress.activity))))
        if progress.total:
            filled = _BAR_WIDTH * progress.done // progress.total
            line.append(f" {'█' * filled}{'░' * (_BAR_WIDTH - filled)} {progress.done}/{progress.total}")
        if (seconds := run.seconds_evaluating) is not None:
            left = progress.done and progress.seconds * (progress.total - progress.done) / progress.done
            line.append(f"  {duration(seconds)}")
            if left >= 1:
                line.append(f", {say('{time} left', time=duration(left))}")
        line.append("  " if progress.total else "…  ")
    if run.last_metrics and not run.progress.is_loading and run.seconds_evaluating is None:
        line.append(say(remark_on_step(run.last_metrics)), "italic")
    return line
