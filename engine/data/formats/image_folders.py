"""A folder of images with a metadata file, in the layout of Hugging Face's `imagefolder`."""

from pathlib import Path

from engine.core.control import Control
from engine.core.progress import watched
from engine.data.formats.json_rows import parse_row
from engine.data.formats.text_formats import CSV_SUFFIXES, JSON_SUFFIXES, Row, row_texts, suffix_of
from engine.data.images import looks_like_image

_SPLIT_FOLDERS = {
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}


def image_folder_splits(folder: Path, encoding: str, control: Control) -> dict[str, list[Row]]:
    """Empty if the folder is not one. `datasets` reads these too, but retypes their values."""
    splits: dict[str, list[Row]] = {}
    files = watched(folder.rglob("*"), control, "listing the files")
    for file in sorted(file for file in files if file.name.startswith("metadata.")):
        subfolder, suffix = file.parent.relative_to(folder), suffix_of(file)
        if suffix not in JSON_SUFFIXES + CSV_SUFFIXES or any(part.startswith(".") for part in subfolder.parts):
            continue
        if not any(looks_like_image(path.name) for path in file.parent.rglob("*")):
            continue  # It describes some other kind of data set.
        texts = row_texts(file, str(file), suffix in CSV_SUFFIXES, encoding, control)
        rows = [_from_top(parse_row(text), subfolder) for text in texts]
        checked = watched(rows, control, "checking the rows", len(rows))
        if rows and not any(looks_like_image(value) for row in checked for value in row.values()):
            continue
        split = next((_SPLIT_FOLDERS[part.lower()] for part in subfolder.parts if part.lower() in _SPLIT_FOLDERS), "")
        splits.setdefault(split or "train", []).extend(rows)
    return splits


def _from_top(row: Row, subfolder: Path) -> Row:
    """A metadata file's paths start at its own folder."""

    def moved(name: str, value: object) -> object:
        if isinstance(value, list):
            return [moved(name, each) for each in value]
        is_path = isinstance(value, str) and looks_like_image(value) and "text" not in name.lower()
        return str(subfolder / str(value)) if is_path else value

    return {name: moved(name, value) for name, value in row.items()} if subfolder.parts else row
