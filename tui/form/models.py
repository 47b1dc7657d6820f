"""Models to suggest, and the architecture that a model's config names."""

import contextlib
import json
import re
from functools import lru_cache
from pathlib import Path

from presets import bundled_path

# With their architectures, so that these fill in before anything is downloaded.
KNOWN_MODELS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": "llama",
    "HuggingFaceTB/SmolLM2-360M-Instruct": "llama",
    "HuggingFaceTB/SmolVLM-256M-Instruct": "idefics3",
    "mlx-community/Qwen2.5-1.5B-Instruct-8bit": "qwen2",
    "mlx-community/Qwen2.5-VL-7B-Instruct-4bit": "qwen2_5_vl",
    "mlx-community/Qwen3.5-0.8B-bf16": "qwen3_5",
    "mlx-community/GLM-OCR-4bit": "glm_ocr",
    "mlx-community/DeepSeek-OCR-8bit": "",
}
_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")


def suggested_models() -> list[str]:
    """The known ones, then the others in the hub's cache."""
    folders = {path.parents[2].name for path in _hub_cache().glob("models--*/snapshots/*/config.json")}
    cached = (folder.removeprefix("models--").replace("--", "/", 1) for folder in sorted(folders))
    return list(dict.fromkeys([*KNOWN_MODELS, *cached]))


def architecture_of(name: str, may_be_adapter: bool = True) -> str:
    """From what is on this machine. Empty if that does not say. An exported adapter has its base's."""
    with contextlib.suppress(OSError, ValueError, RuntimeError, KeyError, TypeError):
        for folder in _folders_of(name):
            if (folder / "config.json").is_file():
                return str(json.loads((folder / "config.json").read_bytes())["model_type"])
            if may_be_adapter and (folder / "adapter_config.json").is_file():
                return architecture_of(json.loads((folder / "adapter_config.json").read_bytes())["model"], False)
    return KNOWN_MODELS.get(name, "")


@lru_cache(maxsize=64)
def is_text_only(name: str) -> bool:
    """False unless its config, or its being a known one, says so."""
    with contextlib.suppress(OSError, ValueError, RuntimeError, TypeError):
        for folder in _folders_of(name):
            if (folder / "config.json").is_file():
                return not any("vis" in key for key in json.loads((folder / "config.json").read_bytes()))
    return KNOWN_MODELS.get(name) in ("llama", "qwen2")


def _folders_of(name: str) -> list[Path]:
    local = Path(bundled_path(name)).expanduser()
    cached = _hub_cache().glob(f"models--{name.replace('/', '--')}/snapshots/*") if _HUB_ID.fullmatch(name) else []
    return [local, local / "adapter", *cached] if name else []


def is_worth_fetching(name: str) -> bool:
    return bool(_HUB_ID.fullmatch(name)) and not architecture_of(name)


def fetch_config(name: str) -> None:
    """Into the hub's cache. It blocks. Starting the run is what reports a name that cannot be fetched."""
    from huggingface_hub import hf_hub_download

    from engine.host.hub import SilentBar

    with contextlib.suppress(OSError, ValueError):
        hf_hub_download(name, "config.json", tqdm_class=SilentBar)


def _hub_cache() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE)
