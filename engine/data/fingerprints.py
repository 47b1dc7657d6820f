"""Digests of what a run reads but does not store, by which a change to it is noticed."""

import hashlib
import os
import re
from pathlib import Path

from engine.settings import ModelSettings, Settings
from engine.settings.loading import other_models

# By the setting that names the thing, and then by its part.
Fingerprints = dict[str, dict[str, str]]

_MODEL_FILE = re.compile(
    r".*\.safetensors|(adapter_|generation_|(pre)?processor_)?config\.json"
    r"|(tokenizer|chat_template|vocab|merges|special_tokens_map|added_tokens).*"
)
_MODEL_BLOCKS, _MODEL_BLOCK_BYTES = 256, 1 << 18


def file_digest(path: Path, blocks: int, block_bytes: int) -> str:
    """Of its size and that many evenly spread blocks, the first and last among them. A smaller file is read whole."""
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        if size <= blocks * block_bytes:
            return hashlib.file_digest(file, "sha256").hexdigest()[:16]
        digest = hashlib.sha256(str(size).encode())
        for block in range(blocks):
            file.seek((size - block_bytes) * block // (blocks - 1))
            digest.update(file.read(block_bytes))
    return digest.hexdigest()[:16]


def model_fingerprints(settings: Settings) -> Fingerprints:
    """Of models that have been loaded, and so are on this machine."""
    names = {"model.name": settings.model.name, "model.adapter": settings.model.adapter, **other_models(settings)}
    models = {key: ModelSettings(name=name) for key, name in names.items() if name} | {"model.name": settings.model}
    return {key: folder_fingerprints(stored_folder(model, settings)) for key, model in models.items()}


def stored_folder(model: ModelSettings, settings: Settings) -> Path:
    """The hub's cache names a model's folder by its commit."""
    from huggingface_hub import try_to_load_from_cache

    if not (folder := Path(model.name)).is_absolute():
        revision = settings.model_copy(update={"model": model}).model_revision
        return Path(str(try_to_load_from_cache(model.name, "config.json", revision=revision))).parent
    return folder / "adapter" if (folder / "session.toml").is_file() else folder


def folder_fingerprints(folder: Path) -> dict[str, str]:
    files = sorted(path for path in folder.glob("[!.]*") if _MODEL_FILE.fullmatch(path.name) and path.is_file())
    return {path.name: file_digest(path, _MODEL_BLOCKS, _MODEL_BLOCK_BYTES) for path in files}
