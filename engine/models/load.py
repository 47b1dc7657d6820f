"""Loads a run's models, each by mlx-lm or mlx-vlm: the policy, and those that its method only consults."""

import json
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from mlx_lm.utils import DEFAULT_ALLOW_PATTERNS, MODEL_REMAPPING
from safetensors import safe_open

from engine.core.commands import command
from engine.core.control import Control
from engine.core.errors import InputError, Message
from engine.core.events import Notice, Progress
from engine.core.text_files import read_text
from engine.data.fingerprints import stored_folder
from engine.host.blas import INSTALL_HINT
from engine.host.device import lacks_fast_blas, prepare_device
from engine.host.hub import download_model
from engine.models.backend import Backend
from engine.models.paths import PathChoice
from engine.models.policy import Policy
from engine.models.text.backend import TextBackend
from engine.models.weights.bases import base_of
from engine.models.weights.peft import is_peft, peft_weights_file
from engine.settings import LoraSettings, ModelSettings, Settings
from engine.settings.loading import adapter_shape, read_adapter_config

_VISION_FILES = [*DEFAULT_ALLOW_PATTERNS, "*.safetensors", "*.model"]
_VISION_KEY = re.compile("vision|visual|^im(g|age)_|^vit_")


@dataclass(frozen=True)
class Models:
    policy: Policy
    ref_model: Policy | None = None
    teacher_model: Policy | None = None

    @classmethod
    def load(cls, settings: Settings, with_images: bool, control: Control) -> "Models":
        policy = load_policy(settings, control, with_images)
        keys = [key for key in ("ref_model", "teacher_model") if key in settings.method.other_models]
        return cls(policy, **{key: _load_frozen(settings, key, policy, with_images, control) for key in keys})

    def configure(self, settings: Settings) -> None:
        self.policy.configure(settings)
        for other in filter(None, (self.ref_model, self.teacher_model)):
            other.configure(other.settings.model_copy(update={"train": settings.train, "method": settings.method}))

    def choose(self, choice: PathChoice) -> None:
        for model in filter(None, (self.policy, self.ref_model, self.teacher_model)):
            model.choose(choice)

    def reference(self) -> AbstractContextManager[Policy]:
        """`method.ref_model`, or else the policy with its starting weights, which under LoRA is no second copy."""
        return nullcontext(self.ref_model) if self.ref_model else self.policy.as_reference()


def load_policy(settings: Settings, control: Control, with_images: bool = False, trains: bool = True) -> Policy:
    prepare_device()
    if trains and lacks_fast_blas():
        control.emit(Notice(f"Matrix products on this CPU are many times slower than need be. {INSTALL_HINT}"))
    backend, folder = choose_backend(settings, control, with_images, trains)
    control.emit(
        Progress("loading the model" if trains else Message("loading {name}", name=Path(settings.model.name).name))
    )
    return Policy(backend, folder, settings, control, trains)


def choose_backend(
    settings: Settings, control: Control, with_images: bool, trains: bool, with_weights: bool = True
) -> tuple[type[Backend], Path]:
    """With the folder of the files that it reads."""
    folder = model_folder(settings, control, with_weights)
    if not _needs_mlx_vlm(read_config(folder, settings), settings, with_images, trains):
        return TextBackend, folder
    from engine.models.vision.backend import VisionBackend  # Takes seconds, which text runs need not pay.

    return VisionBackend, model_folder(settings, control, with_weights, for_vision=True)


def model_folder(settings: Settings, control: Control, with_weights: bool = True, for_vision: bool = False) -> Path:
    """A text model does without the files that mlx-vlm reads, which may hold its weights a second time."""
    name, wanted = settings.model.name, _VISION_FILES if for_vision else DEFAULT_ALLOW_PATTERNS
    if settings.model.revision and Path(name).is_absolute():
        raise InputError(f"model.revision: {name} is not on the hub, so it has no revisions. Unset it.")
    patterns = [pattern for pattern in wanted if with_weights or not pattern.endswith(".safetensors")]
    folder = (
        Path(name) if Path(name).is_absolute() else download_model(name, patterns, control, settings.model_revision)
    )
    if not (folder / "config.json").is_file():
        problem = "has no config.json" if folder.exists() else "does not exist"
        raise InputError(f"model.name: {name} {problem}. Give a hub id, or a folder that mlx-lm or mlx-vlm loads.")
    return folder


def _needs_mlx_vlm(config: dict[str, Any], settings: Settings, with_images: bool, trains: bool) -> bool:
    """A vision model that will be shown no image loads without its tower, if mlx-lm has its language model."""
    if not _has_vision(config):
        if with_images:
            raise InputError(
                f"model.name: {settings.model.name} is a text model, and {settings.data.label} has images. "
                "Choose a vision model, or set data.images = false to train on the text alone."
            )
        return False
    if not (with_images or settings.lora.vision or _starts_from_vision_adapter(settings)) and _mlx_lm_has(config):
        return False
    if trains and settings.method.needs.head:
        raise InputError(f"model.name: {settings.method.name} needs a model that mlx-lm loads, with lora.vision off.")
    return True


def read_config(folder: Path, settings: Settings) -> dict[str, Any]:
    try:
        config = dict(json.loads(read_text(folder / "config.json")))
    except (ValueError, TypeError) as error:
        raise InputError(f"model.name: {folder / 'config.json'} is not a JSON object: {error}.") from error
    return config | ({"model_type": settings.model.type} if settings.model.type else {})


def _has_vision(config: dict[str, Any]) -> bool:
    """Omni models keep their vision config one level down."""
    tables = [config, *(value for value in config.values() if isinstance(value, dict) and "vision_config" in value)]
    return any(value and _VISION_KEY.search(key) for table in tables for key, value in table.items())


def _mlx_lm_has(config: dict[str, Any]) -> bool:
    kind = str(config.get("model_type"))
    kind = MODEL_REMAPPING.get(kind, kind)
    return "model_file" in config or (kind.isidentifier() and find_spec(f"mlx_lm.models.{kind}") is not None)


def _starts_from_vision_adapter(settings: Settings) -> bool:
    """mlx-vlm names an adapter's layers from the top of the model, and mlx-lm from within a block."""
    config = read_adapter_config(Path(settings.model.adapter)) if settings.model.adapter else {}
    if is_peft(config):
        with safe_open(peft_weights_file(Path(settings.model.adapter or "")), "numpy") as stored:
            return any(re.search("vision|visual|connector|projector", name) for name in stored.keys())  # noqa: SIM118
    return any(re.search(r"\.\d+\.", key) for key in config.get("lora_parameters", {}).get("keys") or ())


def settings_for(settings: Settings, key: str) -> Settings:
    """The run's, with the model of `method.KEY` in the policy's place. An export stands for its base and adapter."""
    name, adapter, revision = settings.method.other_models[key], None, None
    folder = Path(name)
    if folder.is_absolute() and (folder / "session.toml").is_file():
        if not (folder / "adapter").is_dir():
            exporting = command("tiller", "export", name, "--to", "DIR")
            raise InputError(f"method.{key}: {name} is a session. Give what `{exporting}` writes.")
        folder = folder / "adapter"
        name = str(folder)
    if folder.is_absolute() and (folder / "adapter_config.json").is_file() and not (folder / "config.json").is_file():
        config = read_adapter_config(folder)
        with naming(key):
            name, revision, adapter = base_of(folder, config, settings.model.name), config.get("revision"), str(folder)
    model = ModelSettings(
        name=name,
        revision=revision,
        type=settings.method.model_dump()[f"{key}_type"],
        adapter=adapter,
        dtype=settings.model.dtype,
        trust_remote_code=settings.model.trust_remote_code,
    )
    shape = adapter_shape(read_adapter_config(folder)) if adapter else {}
    return settings.model_copy(update={"model": model, "lora": LoraSettings.model_validate(shape)})


def model_commits(settings: Settings) -> dict[str, str]:
    """Of the hub's models, which have been loaded, and so are on this machine."""
    others = (settings_for(settings, key).model for key in settings.method.other_models)
    from_hub = (model for model in (settings.model, *others) if not Path(model.name).is_absolute())
    return {model.hub_key: stored_folder(model, settings).name for model in from_hub}


@contextmanager
def naming(key: str) -> Iterator[None]:
    """The loaders speak of the policy's settings."""
    try:
        yield
    except InputError as error:
        text = str(error).replace("model.name:", f"method.{key}:").replace("model.adapter:", f"method.{key}:")
        raise InputError(text.replace("model.type", f"method.{key}_type")) from error


def _load_frozen(settings: Settings, key: str, policy: Policy, with_images: bool, control: Control) -> Policy:
    """It will be given the policy's tokens, so the two must agree on what each one means."""
    with naming(key):
        other = load_policy(settings_for(settings, key), control, with_images, trains=False)
    ours, theirs = policy.chat.vocabulary(), other.chat.vocabulary()
    differing = [token for token in ours.keys() | theirs.keys() if ours.get(token) != theirs.get(token)]
    if real := sorted(token for token in differing if "pad" not in token.lower() or len(token) < 5):
        raise InputError(
            f"method.{key}: {other.settings.model.name} and {settings.model.name} have different vocabularies "
            f"({len(real)} tokens differ, such as {real[0]!r}). Choose a model of the same family."
        )
    if with_images and other.config.get("model_type") != policy.config.get("model_type"):
        raise InputError(f"method.{key}: with images, it must be of the same architecture as {settings.model.name}.")
    # Either may pad its vocabulary further. Neither is then given a token that the other has no row for.
    widths = {each.budget.costs.vocabulary for each in (policy, other)} if not with_images else {0}
    if len(widths) > 1:
        policy.vocabulary_limit = other.vocabulary_limit = min(widths)
    return other
