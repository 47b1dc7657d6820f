"""What the per-prompt curriculum has found: how many prompts there are of each outcome, with an example."""

from rich.cells import cell_len
from rich.text import Text

from engine.core.records import Metrics
from sessions.formatting.wording import sparkline
from tui.curves.plot import coloured
from tui.history import Series
from tui.widgets.language import say
from tui.widgets.text import fitted

# In the order of the plot's colours.
OUTCOMES = {"learnable": "learnable", "out_of_reach": "out of reach", "solved": "solved", "unseen": "unseen"}


def draw_prompts(curriculum: Metrics, width: int, history: dict[str, Series]) -> list[Text]:
    """The counts, each with its course on a scale of its own, and then the examples."""
    names = {key: say(name) for key, name in OUTCOMES.items()}
    counts = {key: f" {curriculum['prompts'][key]:,}" for key in names}
    left, right = (max(map(cell_len, cells.values())) for cells in (names, counts))
    room, lines, examples = max(0, width - left - right - 1), [], []
    for index, (key, name) in enumerate(names.items()):
        course = sparkline(history.get(key, Series()).thinned(room)[1], 0).ljust(room)
        lines.append(Text.assemble(fitted(name, left), " ", coloured(course, index), counts[key].rjust(right)))
        if example := curriculum["examples"].get(key):
            examples.append(Text.assemble(coloured(f"{name}: ", index), fitted(example, width - cell_len(name) - 2)))
    return lines + examples


def tokens_saved(curriculum: Metrics) -> str:
    if (saved := curriculum["tokens_saved"]) is None:
        return ""
    rounded = f"{float(f'{saved:.2g}'):,.0f}"
    return say("about {tokens} tokens saved", tokens=rounded) if saved > 0 else say("no tokens saved")
