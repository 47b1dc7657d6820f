"""Exports the latest checkpoint, as `tiller export` does and in a process of its own."""

from collections.abc import Iterator
from pathlib import Path

from rich.text import Text
from textual.binding import Binding
from textual.containers import Vertical
from textual.widgets import Input

from engine.core.control import Control
from sessions.formatting.wording import printable
from sessions.store.session import Session
from sessions.store.trust import needs_consent
from tui.widgets.asking import Confirm
from tui.widgets.children import last_json_of
from tui.widgets.jobs import Job
from tui.widgets.language import say
from tui.widgets.page import Page

KINDS = {
    "adapter": "The adapter, for mlx-lm or mlx-vlm; or an agent.",
    "peft": "The adapter, for transformers with PEFT.",
    "fused": "A whole model, with the adapter merged in.",
    "pairs": "The best and worst completions, as rows for dpo.",
    "sft": "The completions that pass, as rows for sft.",
    "csv": "The metrics, as a table.",
}


class ExportPage(Page[None]):
    BINDINGS = [
        Binding("enter", "export", "export", priority=True),
        Binding("down", "move(1)", "kind", key_display="↑↓", priority=True),
        Binding("up", "move(-1)", show=False, priority=True),
    ]

    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session, self._kind = session, next(iter(KINDS))
        self._entry = Input(self._suggested, compact=True)
        self._job: Job[list[str]] | None = None
        self.frame = Vertical(self._entry, self.text, classes="dialog")

    def action_move(self, change: int) -> None:
        kinds, was_suggested = list(KINDS), self._entry.value == self._suggested
        self._kind = kinds[(kinds.index(self._kind) + change) % len(kinds)]
        self._entry.value = self._suggested if was_suggested else self._entry.value

    def action_export(self) -> None:
        settings = self._session.engine_settings(self._session.revision)
        if self._kind in ("adapter", "peft", "fused") and needs_consent(settings):
            asked = say("{name} has code of its own, which you have not run. Let it run?", name=settings.model.name)
            self.app.push_screen(
                Confirm(asked, {"y": say("run it")}), lambda yes: self._export("--trust-remote-code") if yes else None
            )
        else:
            self._export()

    def _export(self, *flags: str) -> None:
        def export(control: Control) -> Iterator[list[str]]:
            report, warnings = last_json_of("tiller", arguments, control)
            yield [say("Exported to {path}.", path=report.get("file") or report["folder"]), *warnings]

        if (typed := self._entry.value.strip()) and (self._job is None or self._job.is_done):
            arguments = [
                "export",
                str(self._session.folder),
                "--to",
                str(Path(typed).expanduser().absolute()),
                "--as",
                self._kind,
                "--json",
                *flags,
            ]
            self._job = Job(self, export)

    def situation(self) -> object:
        return self._kind, self._job, self._job and self._job.is_done

    def draw(self) -> Text:
        self.frame.border_title, job = say("Export to"), self._job
        lines = [
            Text(
                f"{'›' if kind == self._kind else ' '} {kind:<8} {say(meaning)}",
                "bold" if kind == self._kind else "dim",
            )
            for kind, meaning in KINDS.items()
        ]
        if job and job.error:
            lines.append(Text(f"\n{printable(job.error)}", "bold red"))
        elif job:
            lines.append(
                Text("\n" + printable("\n".join(job.items[0])), "bold green")
                if job.items
                else Text(f"\n{say('Exporting…')}", "italic")
            )
        return Text("\n").join([Text(), *lines])

    @property
    def _suggested(self) -> str:
        suffix = {"pairs": ".jsonl", "sft": ".jsonl", "csv": ".csv"}.get(self._kind, "")
        return f"{self._session.folder.name}-{self._kind}{suffix}"
