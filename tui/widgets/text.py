"""Text that is fitted to a width, aligned in columns or set apart."""

from collections.abc import Sequence

from rich.cells import cell_len
from rich.text import Text

from sessions.formatting.wording import one_line, printable
from sessions.results.checking import Line


def error_text(problem: object) -> Text:
    return Text(printable(problem), "bold red")


def check_lines(lines: Sequence[Line]) -> Text:
    texts = [Text(f"! {line.text}", "bold yellow") if line.is_warning else Text(line.text) for line in lines]
    for text in texts:
        text.highlight_regex(r"(?s)⟦.*?⟧", "green")
    return Text("\n").join(texts)


def fitted(text: Text | str, width: int) -> Text:
    cell = Text(one_line(text)) if isinstance(text, str) else text.copy()
    cell.truncate(max(1, width), overflow="ellipsis", pad=True)
    return cell


def aligned(rows: Sequence[Sequence[str]]) -> list[Text]:
    widths = [max(cell_len(one_line(cell)) for cell in column) for column in zip(*rows, strict=True)]
    return [Text("  ").join(map(fitted, row, widths)) for row in rows]
