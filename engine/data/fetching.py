"""Has `datasets` fetch a data set, and notes where a commit's files went, so that it opens again with no network.

Left to itself offline, `datasets` opens whichever commit it prepared last, and no JSON or CSV that it did not prepare.
"""

import hashlib
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock

from engine.host.home import private_folder
from engine.settings.data import OneSource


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


def fetch(data: OneSource, splits: set[str]) -> LocalCopy:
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
