"""The base of every screen that opens over the workbench."""

from typing import TypeVar

from textual.await_complete import AwaitComplete
from textual.screen import ModalScreen

Result = TypeVar("Result")


class Modal(ModalScreen[Result]):
    def dismiss(self, result: Result | None = None) -> AwaitComplete:
        """Keys typed quickly may ask twice, or under another screen, and Textual would then close the wrong one."""
        return super().dismiss(result) if self.is_active and self is self.app.screen else AwaitComplete()
