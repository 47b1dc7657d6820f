"""The presets, by purpose, each with what it shows and what it downloads."""

from itertools import groupby

from rich.cells import cell_len
from rich.text import Text
from textual.widgets.option_list import Option

from presets import Preset, all_presets, by_purpose
from sessions.formatting.wording import one_line
from tui.library.runs import HomeList
from tui.widgets.language import language, say
from tui.widgets.text import fitted

MY_DATA = "my data"
_LONGEST_NAME = 24


class PresetList(HomeList):
    def __init__(self) -> None:
        super().__init__(classes="pane")
        self._presets: dict[str, Preset] = {}
        self._drawn: object = None

    @property
    def preset(self) -> Preset | None:
        """None on the line that starts from the user's data."""
        return self._presets.get(self.chosen)

    def reload(self) -> None:
        self._presets = {str(preset.path): preset for preset in by_purpose(all_presets())}
        self._draw()

    def on_resize(self) -> None:
        self._draw()

    def _draw(self) -> None:
        presets, width = list(self._presets.values()), (self.size.width or self.app.size.width - 2) - 1
        if not presets or self._drawn == (drawn := (presets, width, language())):
            return
        self._drawn, self.border_title = drawn, say("Presets")
        names = min(_LONGEST_NAME, max(cell_len(preset.name) for preset in presets)) + 1
        sizes = max(map(cell_len, [say("download"), *(say(preset.download) for preset in presets)]))

        def line(preset: Preset) -> Text:
            name, size = Text(f" {one_line(preset.name)}", "cyan"), Text(one_line(say(preset.download)), "dim")
            summary = fitted(say(preset.summary), width - names - sizes - 2)
            return Text(" ").join([fitted(name, names), summary, fitted(size, sizes)])

        options = [Option(Text.assemble((f"+ {say('New run from my data')}", "bold cyan"), ("  n", "dim")), id=MY_DATA)]
        for purpose, alike in groupby(presets, lambda preset: preset.purpose):
            heading = fitted(Text(one_line(say(purpose)), "bold"), width - sizes) + Text(say("download"), "dim")
            options.append(Option(heading, disabled=True))
            options += [Option(line(each), id=str(each.path)) for each in alike]
        chosen = self.chosen
        self.set_options(options)
        if chosen not in (MY_DATA, *self._presets):
            chosen = str(presets[0].path)
        self.highlighted = self.get_option_index(chosen)
