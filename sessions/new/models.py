"""Models to offer for a task: what each reads, how large it is, and whether it fits this machine."""

import contextlib
import json
import re
from dataclasses import asdict, dataclass, replace
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from engine.core.control import Control
from engine.core.errors import InputError, Message
from engine.core.events import Notice
from engine.workers.worker import call_in_worker
from presets import bundled_path
from sessions.formatting.wording import describe_size

TEXT, CODE, IMAGES, OCR = Message("text"), Message("code"), Message("images"), Message("OCR")
# An adapter's training takes about this much more than the weights. `tiller check` works it out exactly.
_MEMORY_FACTOR, _MEMORY_ADDED = 1.3, 1.5e9
_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")


@dataclass(frozen=True)
class Machine:
    memory: int
    is_cpu: bool


@dataclass(frozen=True)
class Model:
    """`size` is of its files of weights. A CPU computes with those of half precision in float32."""

    architecture: str
    task: Message
    size: float
    is_half: bool = False
    is_here: bool = False

    @property
    def reads_images(self) -> bool:
        return self.task in (IMAGES, OCR)

    def memory(self, machine: Machine) -> float:
        return self.size * (2 if self.is_half and machine.is_cpu else 1) * _MEMORY_FACTOR + _MEMORY_ADDED

    def fits(self, machine: Machine) -> bool:
        return self.memory(machine) <= machine.memory

    def describe(self, machine: Machine) -> Message:
        fit = Message("fits") if self.fits(machine) else Message("too large")
        values = {"task": self.task, "size": describe_size(self.size), "fit": fit}
        if self.is_here:
            return Message("{task}, {size}, {fit}", **values)
        return Message("{task}, {size} download, {fit}", **values)


# So that they can be described before anything is downloaded. Their sizes are approximate.
KNOWN_MODELS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": Model("llama", TEXT, 270e6, is_half=True),
    "HuggingFaceTB/SmolLM2-360M-Instruct": Model("llama", TEXT, 720e6, is_half=True),
    "HuggingFaceTB/SmolVLM-256M-Instruct": Model("idefics3", IMAGES, 510e6, is_half=True),
    "mlx-community/Qwen2.5-1.5B-Instruct-8bit": Model("qwen2", TEXT, 1.6e9),
    "mlx-community/Qwen2.5-Coder-1.5B-Instruct-8bit": Model("qwen2", CODE, 1.6e9),
    "mlx-community/Qwen2.5-VL-7B-Instruct-4bit": Model("qwen2_5_vl", IMAGES, 5.6e9),
    "mlx-community/Qwen3.5-0.8B-bf16": Model("qwen3_5", IMAGES, 1.7e9, is_half=True),
    "mlx-community/GLM-OCR-4bit": Model("glm_ocr", OCR, 1.2e9),
    "mlx-community/DeepSeek-OCR-8bit": Model("", OCR, 4e9),
}
_SUITED = {TEXT: (TEXT,), CODE: (CODE, TEXT), IMAGES: (IMAGES,), OCR: (OCR, IMAGES)}


@cache
def this_machine() -> Machine:
    """Asked in a process of its own, since only a runner's thread may call MLX."""
    return Machine(**call_in_worker(f"{__name__}:measure_machine", {}, Control()))


def measure_machine(control: Control) -> dict[str, Any]:
    from engine.host.device import memory_limit_bytes, on_cpu

    return asdict(Machine(memory_limit_bytes(), on_cpu()))


def suggested_models() -> list[str]:
    """The known ones, then the others in the hub's cache."""
    folders = {path.parents[2].name for path in _hub_cache().glob("models--*/snapshots/*/config.json")}
    cached = (folder.removeprefix("models--").replace("--", "/", 1) for folder in sorted(folders))
    return list(dict.fromkeys([*KNOWN_MODELS, *cached]))


def models_for(task: Message, machine: Machine) -> dict[str, Model]:
    """Those that fit come first, then those that need no download, and the smallest of them first."""
    suited = {name: model for name in suggested_models() if (model := model_named(name))}
    suited = {name: model for name, model in suited.items() if model.task in _SUITED[task] and model.size}

    def place(name: str) -> tuple[bool, bool, bool, bool, float]:
        model = suited[name]
        return not model.fits(machine), name not in KNOWN_MODELS, not model.is_here, model.task != task, model.size

    return {name: suited[name] for name in sorted(suited, key=place)}


def model_named(name: str) -> Model | None:
    """From what is known of it, or is on this machine."""
    folder, known = folder_of(name), KNOWN_MODELS.get(name)
    with contextlib.suppress(OSError, ValueError, TypeError, AttributeError):
        if folder:
            config = json.loads((folder / "config.json").read_bytes())
            size = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
            if known:
                return replace(known, size=size or known.size, is_here=bool(size))
            is_half = "16" in str(config.get("dtype") or config.get("torch_dtype")) and "quantization" not in config
            task = IMAGES if any("vis" in key for key in config) else TEXT
            return Model(str(config.get("model_type", "")), task, size, is_half, bool(size))
    return known


def folder_of(name: str) -> Path | None:
    """Of its config, and of its weights if they are here too."""
    with contextlib.suppress(OSError, ValueError, RuntimeError):
        folders = [folder for folder in _folders_of(name) if (folder / "config.json").is_file()]
        return max(folders, key=lambda folder: any(folder.glob("*.safetensors")), default=None)
    return None


def look_up(name: str, control: Control) -> None:
    """Fetches its config and tokenizer. With the hub out of reach it only says so, since the run may come later."""
    from huggingface_hub.errors import HFValidationError, RepositoryNotFoundError

    from engine.host.hub import download_model

    if (folder := folder_of(name)) and ((folder / "tokenizer.json").is_file() or not _HUB_ID.fullmatch(name)):
        return
    if Path(name).is_absolute():
        if not architecture_of(name):
            raise InputError(f"{name} holds no model: it has no config.json. Give a hub id, or a model's folder.")
        return
    try:
        download_model(name, ["config.json", "tokenizer*.json", "chat_template.*"], control)
    except InputError as error:
        if isinstance(error.__cause__, RepositoryNotFoundError | HFValidationError) and name not in KNOWN_MODELS:
            raise
        told = Message(
            "{name} could not be fetched, so check its name. The lengths are estimated without it.", name=name
        )
        control.emit(Notice(told))


def count_tokens(name: str, texts: list[str]) -> list[int]:
    """Without its tokenizer, two bytes are taken for a token, which errs on the long side."""
    from tokenizers import Tokenizer

    texts = [text.encode(errors="replace").decode() for text in texts]
    if (folder := folder_of(name)) and (file := folder / "tokenizer.json").is_file():
        encodings = Tokenizer.from_file(str(file)).encode_batch(texts, add_special_tokens=False)
        return [sum(encoding.attention_mask) for encoding in encodings]
    return [len(text.encode()) // 2 for text in texts]


def may_think(name: str) -> bool:
    folder = folder_of(name)
    files = [*folder.glob("chat_template.*"), *folder.glob("tokenizer_config.json")] if folder else []
    return any(b"enable_thinking" in file.read_bytes() for file in files)


def architecture_of(name: str, may_be_adapter: bool = True) -> str:
    """From what is on this machine. Empty if that does not say. An exported adapter has its base's."""
    with contextlib.suppress(OSError, ValueError, RuntimeError, KeyError, TypeError):
        for folder in _folders_of(name):
            if (folder / "config.json").is_file():
                return str(json.loads((folder / "config.json").read_bytes())["model_type"])
            if may_be_adapter and (folder / "adapter_config.json").is_file():
                return architecture_of(json.loads((folder / "adapter_config.json").read_bytes())["model"], False)
    return KNOWN_MODELS[name].architecture if name in KNOWN_MODELS else ""


@lru_cache(maxsize=64)
def is_text_only(name: str) -> bool:
    """False unless its config, or its being a known one, says so."""
    return bool((model := model_named(name)) and not model.reads_images)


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
