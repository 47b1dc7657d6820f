"""From a TOML file to checked settings, with errors that name the key and the remedy."""

import json
import re
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from engine.core.errors import InputError, Message, nearest
from engine.core.limits import MOST_TOML_BYTES
from engine.core.text_files import read_text
from engine.core.user_code import Code, collect
from engine.methods.catalogue import METHODS
from engine.methods.disco import RANDOM_RULE
from engine.settings.data import Source
from engine.settings.environment import OWN_REWARD, has_own_reward
from engine.settings.json_schema import names_a_file
from engine.settings.keys import FIELDS, OTHER_MODELS, Changes, Document, as_chosen, flatten, why_unknown, with_changes
from engine.settings.tables import ADDITION_TASK, FORMAT, Settings, dotted

# From a setting's key, and text in it that may be a path, to the text that takes its place.
Move = Callable[[str, str], str]
BUNDLED_PREFIX = "bundled:"
_BEYOND_PLAIN_LORA = (
    *("use_dora", "rank_pattern", "alpha_pattern", "modules_to_save", "bias", "lora_bias", "target_parameters"),
    *("trainable_token_indices", "layer_replication", "alora_invocation_tokens", "use_qalora"),
    *("use_bdlora", "arrow_config", "kasa_config"),
)
# The others, such as PiSSA, OLoRA, CorDA and LoftQ, change the base's weights, which the adapter does not hold.
_STARTS_THAT_KEEP_THE_BASE = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora")
_BOUNDS = {
    "greater_than_equal": "should be greater than or equal to {ge:.15g}",
    "greater_than": "should be greater than {gt:.15g}",
    "less_than_equal": "should be less than or equal to {le:.15g}",
}
_PATH_KEY = re.compile(r"model\.adapter|data\.map|method\.weights|environment\.file|rewards\.[^.]+\.file")
_JUDGE_KEY = re.compile(r"rewards\.[^.]+\.model")
_SCHEMA_KEY = re.compile(r"rewards\.[^.]+\.json_schema")
_NOT_PATHS = (("data.source", ADDITION_TASK), ("data.eval_source", ADDITION_TASK), ("method.weights", RANDOM_RULE))
PATH_OR_ID_KEYS = ("model.name", "data.source", "data.eval_source", *OTHER_MODELS)
_LOOKS_LIKE_PATH = re.compile(r"^[./~]|\.(jsonl?|ndjson|[ct]sv|txt|parquet)$|/.*/|/$", re.IGNORECASE)


def load_settings(path: Path, changes: Changes | None = None) -> Settings:
    """The file's settings with `changes` on top, and every path made absolute."""
    document, changes = read_document(path), anchor_changes(changes or {}, path.parent)
    # A setting that is given one value is no longer varied.
    unswept: Changes = {f"sweep.{key}": None for key in _swept(document) if key in changes}
    document = _with_a_first_arm(with_changes(document, unswept | changes))
    _adopt_adapter_shape(document, path.parent)
    return anchor(validate(document, str(path)), path.parent)


def read_toml_text(path: Path) -> str:
    if _exists(path) and path.stat().st_size > MOST_TOML_BYTES:
        raise InputError(f"{path} is larger than the limit of {MOST_TOML_BYTES // 10**6} MB for settings. Is it data?")
    return read_text(path)


def read_document(path: Path) -> Document:
    try:
        document = tomllib.loads(read_toml_text(path))
    except RecursionError as error:
        raise InputError(f"{path}: this is not valid TOML: it is nested too deeply.") from error
    except ValueError as error:
        raise InputError(f"{path}: this is not valid TOML: {error}.") from error
    stated = document.get("format")
    if isinstance(stated, int) and stated > FORMAT:
        raise InputError(f"{path}: format {stated} is newer than this Tiller reads ({FORMAT}). Upgrade Tiller.")
    return document


def validate(document: Document, source: str | None = None) -> Settings:
    try:
        return Settings.model_validate(document)
    except ValidationError as error:
        problems = sorted(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        described = [_describe(problem, document) for problem in problems]
        raise InputError(*(f"{source}: {each}" if source else each for each in described)) from None


def changed(settings: Settings, changes: Changes) -> Settings:
    return validate(with_changes(as_chosen(settings), changes))


def anchor(settings: Settings, folder: Path) -> Settings:
    """Make paths that are relative to `folder` absolute. The engine takes whatever is left for a hub id."""
    settings = with_paths_moved(settings, lambda key, path: _anchored(key, path, folder))
    if settings.environment and (file := Path(settings.environment.file)).is_file():
        return with_environment_reward(settings, collect(file, []))
    return settings


def with_paths_moved(settings: Settings, move: Move) -> Settings:
    written = flatten(settings.to_document())
    for judge in settings.rewards:
        if judge.url:  # Its `model` is the endpoint's name for one.
            del written[f"rewards.{judge.name}.model"]
    moved = {key: _each_path(key, value, move) for key, value in written.items()}
    return changed(settings, {key: value for key, value in moved.items() if value != written[key]})


def with_environment_reward(settings: Settings, code: Code) -> Settings:
    """With an entry for `get_reward` if the class in `code` has one, and with none if it has none."""
    name, entry = settings.environment and settings.environment.name, settings.environment_reward
    has_one = has_own_reward(code, name) if name else None
    if has_one and not entry:
        if name in settings.reward_names:
            raise InputError(f"rewards.{name}: that name belongs to the environment's {OWN_REWARD}. Rename the reward.")
        return changed(settings, {f"rewards.{name}.function": f"{name}.{OWN_REWARD}"})
    return changed(settings, {f"rewards.{entry.name}": None}) if entry and has_one is False else settings


def other_models(settings: Settings) -> dict[str, str]:
    return {f"method.{key}": name for key, name in settings.method.other_models.items()}


def anchor_changes(changes: Changes, fallback: Path) -> Changes:
    """A path typed on the command line starts at the working directory, unless only `fallback` has it."""

    def move(key: str, path: str) -> str:
        return _anchored(key, path, fallback if _exists(fallback / path) and not _exists(Path(path)) else Path.cwd())

    return {key: _each_path(key, value, move) for key, value in changes.items()}


def _each_path(key: str, value: Any, move: Move) -> Any:
    if key == "sweep" and isinstance(value, dict):
        return {swept: _each_path(f"sweep.{swept}", values, move) for swept, values in dotted(value).items()}
    if key.startswith("sweep.") and isinstance(value, list):
        return [_each_path(key.removeprefix("sweep."), each, move) for each in value]
    if key == "data.source" and isinstance(value, list):
        return [
            each | {"source": _each_path(key, each["source"], move)}
            if isinstance(each, dict) and "source" in each
            else _each_path(key, each, move)
            for each in value
        ]
    if key == "rewards" and isinstance(value, list):
        return [_each_path("rewards.any", each, move) for each in value]
    if isinstance(value, dict):
        return {name: _each_path(f"{key}.{name}", each, move) for name, each in value.items()}
    if key == "data.map" and isinstance(value, str) and ":" in value:
        file, _, name = value.rpartition(":")
        return f"{move(key, file)}:{name}" if file else value
    return move(key, value) if isinstance(value, str) else value


def _swept(document: Document) -> dict[str, Any]:
    return dotted(document["sweep"]) if isinstance(document.get("sweep"), dict) else {}


def _with_a_first_arm(document: Document) -> Document:
    """A setting that is required may be given in the sweep alone."""
    given, varied = dotted(document), _swept(document)
    lacking = [key for key in varied if key in FIELDS and FIELDS[key].is_required() and key not in given]
    return with_changes(
        document, {key: varied[key][0] for key in lacking if varied[key] and isinstance(varied[key], list)}
    )


def _exists(path: Path) -> bool:
    try:
        return path.exists()
    except OSError:  # Such as a long prompt, which is too long for a file name.
        return False


def _anchored(key: str, value: str, folder: Path) -> str:
    if value.startswith((BUNDLED_PREFIX, "/")) or (key, value) in _NOT_PATHS:
        return value
    if _JUDGE_KEY.fullmatch(key):  # An endpoint's names may hold several slashes, and are no paths.
        is_folder = value.startswith((".", "~")) or _exists(folder / value / "config.json")
        return str((folder / Path(value).expanduser()).resolve()) if is_folder else value
    is_schema_file = _SCHEMA_KEY.fullmatch(key) and names_a_file(value)
    is_path = (is_schema_file or _PATH_KEY.fullmatch(key)) or (
        key in PATH_OR_ID_KEYS and (_LOOKS_LIKE_PATH.search(value) or _exists(folder / value))
    )
    if not is_path:
        return value
    path = folder.resolve() / Path(value).expanduser()
    # A linked file keeps its own name: the hub's cache links to files that have no suffix.
    return str(path.resolve() if path.is_dir() else path.parent.resolve() / path.name)


def read_adapter_config(folder: Path) -> dict[str, Any]:
    try:
        config: dict[str, Any] = json.loads((folder / "adapter_config.json").read_text())
    except (OSError, ValueError) as error:
        raise InputError(
            f"model.adapter: {folder} has no readable adapter_config.json. "
            "Give a session, or a folder written by `tiller export`, mlx-lm or PEFT."
        ) from error
    return config


def adapter_shape(config: dict[str, Any]) -> dict[str, float]:
    """The `[lora]` settings that an adapter was made with."""
    if config.get("fine_tune_type") == "full":
        return {"rank": 0}
    if "peft_type" in config:
        return _shape_of_peft(config)
    try:
        lora = config["lora_parameters"]
        return {"rank": lora["rank"], "alpha": lora["scale"] * lora["rank"]}
    except (KeyError, TypeError) as error:
        raise InputError("model.adapter: its adapter_config.json is in neither mlx-lm's layout nor PEFT's.") from error


def _shape_of_peft(config: dict[str, Any]) -> dict[str, float]:
    unusual = [key for key in _BEYOND_PLAIN_LORA if config.get(key) not in (None, False, "none", [], {})]
    if (start := str(config.get("init_lora_weights")).lower()) not in _STARTS_THAT_KEEP_THE_BASE:
        unusual.append(f"init_lora_weights = {start:.40}")
    if (
        config["peft_type"] != "LORA"
        or unusual
        or not all(type(config.get(key)) in (int, float) for key in ("r", "lora_alpha"))
    ):
        raise InputError(
            f"model.adapter: this PEFT adapter is not a plain LoRA ({', '.join(unusual) or config['peft_type']}). "
            "Merge it with PEFT's merge_and_unload(), and give the result as model.name."
        )
    return {
        "rank": config["r"],
        "alpha": float(config["lora_alpha"]) * (config["r"] ** 0.5 if config.get("use_rslora") else 1),
    }


def _adopt_adapter_shape(document: Document, folder: Path) -> None:
    model, lora = document.get("model"), document.get("lora", {})
    if isinstance(model, dict) and isinstance(model.get("adapter"), str) and isinstance(lora, dict):
        config = read_adapter_config(folder / Path(model["adapter"]).expanduser())
        document["lora"] = adapter_shape(config) | lora


def _describe(problem: ErrorDetails, document: Document) -> str:
    key, kind = _key_of(problem["loc"], document), problem["type"]
    if kind == "extra_forbidden" and key in FIELDS and key.startswith("method."):
        owners = [name for name, each in METHODS.items() if key.removeprefix("method.") in each.model_fields]
        return f"{key}: {document['method']['name']} has no such setting. It belongs to {', '.join(owners)}."
    if kind == "extra_forbidden" and key.startswith("data.source."):
        return f"{key}: one of several sources takes {', '.join(Source.model_fields)}, and nothing else."
    if kind == "extra_forbidden":
        return f"{key}: {why_unknown(key)}"
    if kind in ("missing", "union_tag_not_found"):
        required = {"model": "model.name", "data": "data.source", "method": "method.name"}.get(key, key)
        return Message("{key}: this setting is required. Add it.", key=required)
    if kind == "union_tag_invalid":
        name = str(problem["input"]["name"])
        closest = nearest(name, METHODS)
        return f"method.name: unknown method '{name}'. The nearest is {closest}, of {', '.join(METHODS)}."
    if kind == "value_error":
        cause = problem["ctx"]["error"].args[0]
        return Message("{key}: {cause}.", key=key, cause=cause) if key else Message("{cause}.", cause=cause)
    if kind in ("model_type", "model_attributes_type") or (key, kind) == ("rewards", "list_type"):
        header = "[[rewards]]" if key.startswith("rewards") else f"[{key}]"
        return f"{key}: write this as a {header} table."
    cause = (
        Message(_BOUNDS[kind], **problem["ctx"]) if kind in _BOUNDS else Message(problem["msg"].removeprefix("Input "))
    )
    return Message("{key}: {cause}, not {value}.", key=key, cause=cause, value=repr(problem["input"]))


def _key_of(location: tuple[int | str, ...], document: Document) -> str:
    parts = list(location)
    if parts[:1] == ["method"] and len(parts) > 1:
        del parts[1]  # Pydantic names the method's class here.
    if parts[:2] == ["data", "source"]:
        del parts[2:3]  # And here whether it is one source or several.
    if parts[:1] == ["rewards"] and len(parts) > 1:
        reward = document["rewards"][parts[1]]
        parts[1] = reward.get("name", parts[1]) if isinstance(reward, dict) else parts[1]
    return ".".join(map(str, parts))
