"""Exports the latest checkpoint, its completions or its metrics."""

from pathlib import Path

from rich.text import Text
from textual.binding import Binding
from textual.containers import Vertical
from textual.widgets import Input

from engine.core.control import Control
from engine.core.records import Metrics
from sessions.formatting.wording import describe_size, printable
from sessions.results.exporting import MODEL_KINDS, Request, export
from sessions.results.uploading import repository_in
from sessions.store.session import Session
from sessions.store.trust import needs_consent
from tui.widgets.asking import Confirm
from tui.widgets.jobs import SECONDS_BETWEEN_LOOKS, job_in_worker
from tui.widgets.language import say
from tui.widgets.pacing import repeat
from tui.widgets.page import Page, arrows
from tui.widgets.text import error_text

KINDS = {
    "adapter": "The adapter, for mlx-lm or mlx-vlm; or an agent.",
    "peft": "The adapter, for transformers with PEFT.",
    "fused": "A whole model, with the adapter merged in.",
    "ollama": "A whole model and its Modelfile, for Ollama.",
    "pairs": "The best and worst completions, as rows for dpo.",
    "sft": "The completions that pass, as rows for sft.",
    "csv": "The metrics, as a table.",
}


class ExportPage(Page[None]):
    BINDINGS = [
        Binding("enter", "export", "export", priority=True),
        *arrows("↑↓", "kind"),
    ]

    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session, self._unsent = session, dict[str, object]()
        self._entry = Input(self._suggested, compact=True)
        self.frame = Vertical(self._entry, self.text, classes="dialog")

    def on_mount(self) -> None:
        repeat(self, SECONDS_BETWEEN_LOOKS, self._ask_to_send)

    def action_move(self, change: int) -> None:
        was_suggested = self._entry.value == self._suggested
        self.index += change
        if was_suggested:
            self._entry.value = self._suggested

    def action_export(self) -> None:
        settings = self._session.engine_settings(self._session.revision)
        if self._kind in MODEL_KINDS and needs_consent(settings):
            asked = say("{name} has code of its own, which you have not run. Let it run?", name=settings.model.name)
            self.app.push_screen(Confirm(asked, {"y": say("run it")}), lambda yes: self._export(True) if yes else None)
        else:
            self._export(False)

    def _export(self, is_trusted: bool) -> None:
        if (typed := self._entry.value.strip()) and (self.job is None or self.job.is_done):
            self._unsent = {
                "folder": self._session.folder,
                "target": typed,
                "kind": self._kind,
                "is_trusted": is_trusted,
            }
            self._start(self._unsent | {"sends": False})

    def _start(self, given: dict[str, object]) -> None:
        self.job = job_in_worker(self, export_from, **given)

    def _ask_to_send(self) -> None:
        """An export for the hub is made first only to list its files."""
        if self._unsent and self.job and (listed := self.job.result) and "files" in listed:
            given, self._unsent = self._unsent | {"sends": True}, {}
            files = ", ".join(f"{name} ({describe_size(size)})" for name, size in listed["files"].items())
            asked = say("Send these files to {name}, a private repository?", name=listed["repository"])
            question = Confirm(f"{asked}\n{files}", {"y": say("send them")})
            self.app.push_screen(question, lambda yes: self._start(given) if yes else None)

    def draw(self) -> Text:
        self.frame.border_title, job, lines = say("Export to"), self.job, [Text()]
        for kind, meaning in KINDS.items():
            line = f"{kind:<8} {say(meaning)}"
            lines.append(Text(f"› {line}", "bold") if kind == self._kind else Text(f"  {line}", "dim"))
        if job and job.result and job.result.get("uploaded") is False:
            lines.append(Text(f"\n{say('Nothing was sent.')}"))
        elif job and job.result:
            done = say(
                "Exported to {path}.", path=job.result.get("url") or job.result.get("file") or job.result["folder"]
            )
            lines.append(Text(f"\n{printable(done)}", "bold green"))
            notices = job.result["warnings"] if "url" in job.result else job.notices
            lines += [Text(printable(notice), "yellow") for notice in notices]
        elif job:
            lines.append(error_text(f"\n{job.error}") if job.error else Text(f"\n{say('Exporting…')}", "italic"))
        return Text("\n").join(lines)

    @property
    def _kind(self) -> str:
        return list(KINDS)[self.index % len(KINDS)]

    @property
    def _suggested(self) -> str:
        suffix = {"pairs": ".jsonl", "sft": ".jsonl", "csv": ".csv"}.get(self._kind, "")
        return f"{self._session.folder.name}-{self._kind}{suffix}"


def export_from(folder: str, target: str, kind: str, is_trusted: bool, sends: bool, control: Control) -> Metrics:
    target = target if repository_in(target) else str(Path(target).expanduser().absolute())
    return export(Session(Path(folder)), target, Request(kind, trust_remote_code=is_trusted), control, lambda: sends)
