"""A list to choose from."""

from textual.widgets import OptionList


class Options(OptionList):
    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        """With no room for a line, Textual lays none out, and fails if it is asked to page through them."""
        return action not in ("page_up", "page_down") or bool(self.scrollable_content_region.area)
