"""Opens a split of a data source: a task, a file, a folder or a hub data set."""

import contextlib
import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from importlib import import_module
from itertools import chain
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from filelock import FileLock

from engine.core.control import Control
from engine.core.errors import InputError, Message
from engine.core.events import Progress
from engine.core.progress import watched
from engine.core.text_files import encoding_of
from engine.core.user_code import is_litter
from engine.data.formats.archives import unpacked
from engine.data.formats.image_folders import image_folder_splits
from engine.data.formats.text_formats import (
    CSV_SUFFIXES,
    DATA_SUFFIXES,
    JSON_SUFFIXES,
    Rows,
    StoredRows,
    row_texts,
    suffix_of,
)
from engine.data.task_rows import task_splits
from engine.host.home import private_folder
from engine.host.hub import in_background, unreachable
from engine.settings.data import OneSource
from engine.settings.environment import MADE_UP_TASKS
from engine.settings.tables import ADDITION_TASK

# The function that gives each task's splits. It is named, and not imported, since the tasks build on this package.
TASKS = {
    ADDITION_TASK: "engine.tasks.addition:splits",
    "formulas": "engine.tasks.formulas:splits",
    MADE_UP_TASKS: f"{__name__}:blank_splits",
}
# `datasets` calls the split of a file with any of these names `validation`.
_VALIDATION = r"\b(validation|valid|val|dev)\b"


@dataclass
class LocalCopy:
    """JSON and CSV are `files`: by split, each address with its path. Anything else is `prepared` as Arrow."""

    commit: str | None
    is_csv: bool = False
    files: dict[str, dict[str, str]] = field(default_factory=dict)
    prepared: dict[str, str] | None = None

    def has(self, splits: set[str]) -> bool:
        if self.prepared:
            return Path(self.prepared["folder"]).is_dir()
        return all(
            self.files.get(name) and all(Path(each).exists() for each in self.files[name].values()) for name in splits
        )

    def open_prepared(self, split: str) -> Any:
        import datasets
        from datasets.arrow_reader import ArrowReader

        assert self.prepared
        info = datasets.DatasetInfo.from_directory(self.prepared["folder"])
        instruction = "+".join(info.splits) if split == "all" else split
        reader = ArrowReader(self.prepared["folder"], info)
        return datasets.Dataset(**reader.read(self.prepared["name"], instruction, info.splits.values()))


def blank_splits() -> dict[str, Rows]:
    return dict.fromkeys(("train", "test"), [{"prompt": [{"role": "user", "content": ""}]}] * 1024)


def has_validation_file(data: OneSource) -> bool:
    """As in mlx-lm's layout: a folder with `valid.jsonl` beside `train.jsonl`."""
    folder = unpacked(data.source, Control())
    if not (folder.is_absolute() and folder.is_dir()) or re.search(rf"{_VALIDATION}|\ball\b", data.split):
        return False
    files = (file for file in folder.iterdir() if suffix_of(file) in DATA_SUFFIXES)
    return any(re.fullmatch(_VALIDATION, file.name.partition(".")[0]) and file.stat().st_size for file in files)


def encodings_of(data: OneSource) -> list[str]:
    """Those that the source's own JSON and CSV files are read in."""
    path = unpacked(data.source, Control())
    files = [] if not path.is_absolute() else sorted(path.iterdir()) if path.is_dir() else [path]
    texts = (file for file in files if suffix_of(file) in JSON_SUFFIXES + CSV_SUFFIXES and not is_litter(file.name))
    names = set()
    for file in texts:
        with contextlib.suppress(InputError):  # Not every file of a folder is read.
            names.add(encoding_of(file, data.encoding).removesuffix("-sig"))
    return sorted(names)


def open_split(data: OneSource, split: str, control: Control) -> Rows:
    return open_split_at_commit(data, split, control)[0]


def open_split_at_commit(data: OneSource, split: str, control: Control) -> tuple[Rows, str | None]:
    """With the commit that the rows are of, if they are from the hub."""
    path = unpacked(data.source, control)
    if data.revision and (data.source in TASKS or data.task or path.is_absolute()):
        raise InputError(f"data.revision: {data.source} is not on the hub, so it has no revisions. Unset it.")
    if data.task:
        return _sliced(task_splits(data, control), split, data.source, control), None
    if data.source in TASKS:
        return _sliced(resolve_name(TASKS[data.source])(), split, data.source, control), None
    if path.is_absolute() and not path.exists():
        raise InputError(f"data.source: {path} does not exist. Check the path.")
    if path.is_absolute() and path.is_file() and path.suffix.lower() != ".parquet":
        if suffix_of(path) not in JSON_SUFFIXES + CSV_SUFFIXES:
            raise InputError(f"data.source: {path} is not a kind Tiller reads. Save it as JSONL, JSON, CSV or Parquet.")
        rows = StoredRows(row_texts(path, data.source, suffix_of(path) in CSV_SUFFIXES, data.encoding, control))
        return _sliced({"train": rows}, split, data.source, control), None
    may_hold_images = path.is_absolute() and path.is_dir() and data.images
    if may_hold_images and (splits := image_folder_splits(path, data.encoding, control)):
        return _sliced(splits, split, data.source, control), None
    if path.is_absolute() and not (path / "README.md").exists():  # A card may name its splits as it likes.
        split = re.sub(_VALIDATION, "validation", split)
    progress = Progress(Message("loading {name}", name=Path(data.source).name if path.is_absolute() else data.source))
    copy, prepared = in_background(lambda: _fetched(data, path, split), lambda: progress, control)
    if copy.prepared:
        return prepared, copy.commit
    texts = {name: StoredRows(_texts(files, copy.is_csv, data, control)) for name, files in copy.files.items()}
    return _sliced(texts, split, data.source, control), copy.commit


def _fetched(data: OneSource, path: Path, split: str) -> tuple[LocalCopy, Any]:
    """With the split itself, if it is prepared as Arrow."""
    import datasets  # Takes seconds, and text files do without it.

    datasets.disable_progress_bars()
    try:
        names = {part.split("[")[0].strip() for part in split.split("+")}
        copy = _fetch(data.reading(str(path)) if path.is_absolute() else data, names)
        if copy.prepared is None:
            return copy, None
        dataset = copy.open_prepared(split)
    except (OSError, ValueError, datasets.exceptions.DatasetsError) as error:
        if isinstance(error, OSError) and not path.is_absolute():
            raise unreachable("data.source", data.source, error) from error
        raise InputError(
            f"{data.source}: {error.__cause__ or error}\nCheck data.source, data.subset and data.split."
        ) from error
    _leave_images_encoded(dataset.info.features)
    return copy, dataset


def _leave_images_encoded(feature: Any) -> None:
    """Decoding here would open every image of every row that is read, and fail without naming the row."""
    import datasets

    if isinstance(feature, datasets.Image):
        feature.decode = False
    elif isinstance(feature, dict):
        for each in feature.values():
            _leave_images_encoded(each)
    elif hasattr(feature, "feature"):
        _leave_images_encoded(feature.feature)


def _texts(files: dict[str, str], is_csv: bool, data: OneSource, control: Control) -> Iterator[str]:
    """`datasets` has fetched the files and unpacked any archives, and their values are read as written."""
    for url, fetched in files.items():
        inside = sorted(file for file in Path(fetched).rglob("*.*") if file.is_file() and not is_litter(file.name))
        for file in inside if Path(fetched).is_dir() else [Path(fetched)]:
            yield from row_texts(file, f"{data.source} ({Path(url).name})", is_csv, data.encoding, control)


def _sliced(splits: Mapping[str, Rows], split: str, source: str, control: Control) -> Rows:
    if split in splits:
        return splits[split]
    datasets = in_background(lambda: import_module("datasets"), lambda: Progress("reading the data"), control)
    try:
        parts = datasets.ReadInstruction.from_spec(split).to_absolute({name: len(splits[name]) for name in splits})
    except ValueError as error:
        raise InputError(
            f"{source}: there is no split '{split}'. In data.split and data.eval_split, "
            f"use {' or '.join(splits)}, or a slice such as train[:100]."
        ) from error
    chosen = [(splits[part.splitname], range(len(splits[part.splitname]))[part.from_ : part.to]) for part in parts]
    if stored := [map(rows.text, indices) for rows, indices in chosen if isinstance(rows, StoredRows)]:
        return StoredRows(watched(chain(*stored), control, "storing the rows", sum(len(each) for _, each in chosen)))
    return [rows[index] for rows, indices in chosen for index in indices]


def _fetch(data: OneSource, splits: set[str]) -> LocalCopy:
    """It notes where a commit's files went, so that the data set opens again with no network.

    Left to itself offline, `datasets` opens whichever commit it prepared last, and no unprepared JSON or CSV.
    """
    if Path(data.source).is_absolute():
        return _through_datasets(data, splits)
    note = _note_of(data, splits)
    with FileLock(note.with_suffix(".lock")):
        known = LocalCopy(**json.loads(note.read_text())) if note.is_file() and note.stat().st_size else None
    known = known if known and known.has(splits) else None
    if known and known.commit == data.revision:
        return known
    try:
        copy = _through_datasets(data, splits)
    except ConnectionError:
        if known is None:
            raise
        return known
    if copy.commit is None:  # The hub is out of reach, and `datasets` has offered what it prepared last.
        if data.revision and not known:
            raise ConnectionError(f"the hub is out of reach, and revision {data.revision} was never fetched")
        return known or copy
    for path in {note, _note_of(data.model_copy(update={"revision": copy.commit}), splits)}:
        with FileLock(path.with_suffix(".lock")):
            path.write_text(json.dumps(asdict(copy)))
    return copy


def _note_of(data: OneSource, splits: set[str]) -> Path:
    key = json.dumps([data.hub_key, data.subset, sorted(splits)])
    return private_folder("downloads/datasets") / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.json"


def _through_datasets(data: OneSource, splits: set[str]) -> LocalCopy:
    import datasets

    path = Path(data.source)
    if path.is_absolute() and path.is_file():
        builder = datasets.load_dataset_builder("parquet", data_files=str(path))
    else:
        builder = datasets.load_dataset_builder(data.source, data.subset, revision=data.revision)
    # It reads a hub data set from hf://datasets/NAME@COMMIT.
    commit = builder.base_path.rpartition("@")[2] if builder.repo_id and builder.base_path else None
    if builder.name not in ("csv", "json"):
        builder.download_and_prepare()
        return LocalCopy(commit, prepared={"folder": builder.cache_dir, "name": builder.dataset_name})
    # It would go on reading what it unpacked first, however the user's archive has changed since.
    downloads = datasets.DownloadManager(download_config=datasets.DownloadConfig(force_extract=path.is_absolute()))
    files = {}
    for name, listed in builder.config.data_files.items():
        urls = [str(url) for url in listed if name in splits]
        files[str(name)] = dict(zip(urls, map(str, downloads.download_and_extract(urls)), strict=True))
    return LocalCopy(commit, builder.name == "csv", files)
