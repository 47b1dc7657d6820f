"""Models from the hub, for tests of their files and tokenizers."""

import json
import re
import shutil
from pathlib import Path

import mlx.core as mx
from huggingface_hub import snapshot_download


def shallow_copy(name, folder, blocks):
    """The real checkpoint's files and weights, less all but the first blocks of each tower, which cost minutes."""
    real = Path(
        snapshot_download(name, allow_patterns=["*.json", "merges.txt", "model.safetensors"], ignore_patterns="*/*")
    )
    shutil.copytree(real, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    config = json.loads((real / "config.json").read_text())
    for tower in [config[name] for name in ("text_config", "vision_config") if name in config] or [config]:
        tower["num_hidden_layers"] = blocks
    (folder / "config.json").write_text(json.dumps(config))
    kept = {
        key: weight
        for key, weight in mx.load(str(real / "model.safetensors")).items()
        if not (block := re.search(r"\.layers\.(\d+)\.", key)) or int(block[1]) < blocks
    }
    mx.save_safetensors(str(folder / "model.safetensors"), kept, {"format": "pt"})
    return folder
