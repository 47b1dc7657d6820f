"""Rows of text in aligned columns."""

from rich.cells import cell_len, set_cell_size

from sessions.formatting.wording import one_line


def print_table(rows: list[list[str]]) -> None:
    rows = [[one_line(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(set_cell_size, row, widths)).rstrip())
