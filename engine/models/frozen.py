"""Models that a method consults but does not train: a reference, or a teacher."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from engine.core.commands import command
from engine.core.control import Control
from engine.core.errors import InputError
from engine.data.fingerprints import stored_folder
from engine.export.bases import base_of
from engine.models.load import load_policy
from engine.models.policy import Policy
from engine.settings import LoraSettings, ModelSettings, Settings
from engine.settings.loading import adapter_shape, read_adapter_config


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


def load_frozen(settings: Settings, key: str, policy: Policy, with_images: bool, control: Control) -> Policy:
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
    if with_images and other.backend.config.get("model_type") != policy.backend.config.get("model_type"):
        raise InputError(f"method.{key}: with images, it must be of the same architecture as {settings.model.name}.")
    # Either may pad its vocabulary further. Neither is then given a token that the other has no row for.
    widths = {each.budget.costs.vocabulary for each in (policy, other)} if not with_images else {0}
    if len(widths) > 1:
        policy.vocabulary_limit = other.vocabulary_limit = min(widths)
    return other
