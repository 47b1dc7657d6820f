"""Settings addressed by dotted key, as `--set` and the app's form address them."""

import copy
import difflib
import re
import tomllib
from typing import Any

from pydantic.fields import FieldInfo

from engine.core.declaration import Change, Table, extra
from engine.core.errors import InputError, nearest
from engine.methods import base
from engine.methods.catalogue import METHODS
from engine.methods.group import GroupMethod
from engine.settings.data import Columns, DataSettings
from engine.settings.environment import EnvironmentSettings
from engine.settings.fields import Name
from engine.settings.library import TASK_KEYS, TASK_REWARD, names_a_task, trains_on_a_task
from engine.settings.rewards import RewardSettings
from engine.settings.tables import (
    MODEL_TABLES,
    CurriculumSettings,
    LoraSettings,
    ModelSettings,
    Settings,
    TrainSettings,
    dotted,
    method_of,
)
from engine.settings.trl_names import TILLERS_NAMES, advice_on

Document = dict[str, Any]
# Dotted key to new value. None returns a setting to its default, or removes a reward or a table.
Changes = dict[str, Any]

TABLES: dict[str, type[Table]] = {
    "": Settings,
    "model": ModelSettings,
    "lora": LoraSettings,
    "data": DataSettings,
    "data.columns": Columns,
    "method": GroupMethod,
    "train": TrainSettings,
    "curriculum": CurriculumSettings,
    "environment": EnvironmentSettings,
    "rewards.NAME": RewardSettings,
}

OTHER_MODELS = tuple(f"method.{key}" for key in base.OTHER_MODELS)
# Each with what to write in its place.
REMOVED = {
    "data.use_validation_file": "In place of false, set data.holdout",
    "data.extra_columns": "In place of false, list the columns to keep from the model in data.columns.ignore",
    "data.thinking": 'In place of "mlx-lm", set data.template_options.enable_thinking = true',
}
_NEARLY_THE_SAME = 0.88
# Setting one of these unsets the other.
_EITHER = {
    **{"train.epochs": "train.steps", "train.steps": "train.epochs"},
    **{"train.warmup_ratio": "train.warmup_steps", "train.warmup_steps": "train.warmup_ratio"},
    "data.eval_source": "data.holdout",
}


def _fields(table: str, declared: type[Table]) -> dict[str, FieldInfo]:
    return {f"{table}.{name}".lstrip("."): field for name, field in declared.model_fields.items() if field.title}


def method_fields(method: str) -> dict[str, FieldInfo]:
    """As that method declares them: its name, its own settings, and last those that it inherits."""
    declared = METHODS[method]
    lineage = [each for each in declared.__mro__ if issubclass(each, Table)]
    by_class = [vars(each).get("__annotations__", {}) for each in lineage]
    # A member of a family only changes defaults, so the family's order holds.
    names = [name for names in (by_class[1:] if declared.family else by_class) for name in names]
    first = ["name", *(["beta"] if "beta" in names else [])]
    fields = _fields("method", declared) | {"method.name": GroupMethod.model_fields["name"]}
    return {key: fields[key] for name in [*first, *names] if (key := f"method.{name}") in fields}


# Where methods share a key, the first one's declaration stands for it.
FIELDS: dict[str, FieldInfo] = {}
for _table, _declared in TABLES.items():
    for _each in [_declared, *METHODS.values()] if _table == "method" else [_declared]:
        for _key, _field in _fields(_table, _each).items():
            FIELDS.setdefault(_key, _field)


def change_needed(key: str) -> Change:
    if key == "method.name" or key.removesuffix("_type") in OTHER_MODELS:
        return Change.FORK
    if key in FIELDS and (own := extra(FIELDS[key], "change")) is not None:
        return Change(own)
    table = key.split(".")[0]
    return TABLES.get("rewards.NAME" if table == "rewards" else table, Settings).change


def nearest_key(key: str) -> str:
    """A key of the same name in another table is a likelier meaning than a similar spelling."""
    table, *_ = parts = key.split(".")
    if table == "rewards" and len(parts) == 3:
        return f"rewards.{parts[1]}.{nearest(parts[2], RewardSettings.model_fields)}"
    misplaced = [known for known in FIELDS if known.split(".")[-1] == parts[-1]]
    return nearest(key, misplaced or [*FIELDS, *filter(None, TABLES), "rewards"])


def why_unknown(key: str) -> str:
    """The rest of a sentence that begins with the key."""
    if key in REMOVED:
        return f"this setting no longer exists. Remove it. {REMOVED[key]}."
    name, ours = key.rpartition(".")[2], [known.rpartition(".")[2] for known in FIELDS]
    is_ours_misplaced = name not in TILLERS_NAMES and difflib.get_close_matches(name, ours, cutoff=_NEARLY_THE_SAME)
    of_trl = None if key.startswith("rewards.") or is_ours_misplaced else advice_on(key)
    return of_trl or f"unknown setting. The nearest is {nearest_key(key)}."


def parse_value(key: str, text: str) -> Any:
    """TOML where it is TOML, otherwise the text itself. Nothing at all unsets."""
    if not text.strip():
        return None
    declared = FIELDS.get(re.sub(r"^rewards\.[^.]+", "rewards.NAME", key))
    takes_text = declared is not None and (declared.annotation in (str, str | None, Name | None) or key == "data.map")
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        # TOML has no `.5`, but people type it.
        value = float(text) if re.fullmatch(r"\s*[+-]?\.\d+\s*", text) else text
    takes_text |= key == "data.source" and not isinstance(value, list)
    return text if takes_text and not isinstance(value, str) else value


def parse_assignments(assignments: list[str]) -> Changes:
    changes = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals or not key.strip():
            raise InputError(f"--set {assignment}: write it as KEY=VALUE, for example train.steps=50.")
        if assignment != assignment.encode(errors="ignore").decode():
            raise InputError(f"--set {key}: the value is not text in this locale's encoding. Use a UTF-8 locale.")
        changes[key.strip()] = parse_value(key.strip(), text)
    return changes


def flatten(document: Document, prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in document.items():
        key = prefix + name
        if key == "rewards":
            for reward in value:
                flat |= flatten(reward, f"rewards.{reward['name']}.")
        elif key in TABLES:
            flat |= flatten(value, f"{key}.")
        else:
            flat[key] = value
    return flat


def differences(old: Settings, new: Settings) -> Changes:
    before, after = flatten(old.to_document()), flatten(new.to_document())
    return {key: after.get(key) for key in before | after if before.get(key) != after.get(key)}


def chosen_defaults(settings: Settings) -> list[str]:
    """The method's settings that were given, though as their defaults. Another method has to keep them."""
    method, fields = settings.method, type(settings.method).model_fields
    if all(name in method.model_fields_set for name, field in fields.items() if field.default is not None):
        return []  # Every one is spelled out, as in a session's own TOML, so none stands out as chosen.
    return [name for name, value in method.model_dump(exclude_unset=True).items() if value == fields[name].default]


def as_chosen(settings: Settings, kept: list[str] | None = None) -> Document:
    """Its document, without those of the method's defaults that nobody chose."""
    document, fields = settings.to_document(), type(settings.method).model_fields
    kept = ["name", *(chosen_defaults(settings) if kept is None else kept)]
    chosen = {key: value for key, value in document["method"].items() if key in kept or value != fields[key].default}
    if "learning_rate" not in settings.train.model_fields_set:
        del document["train"]["learning_rate"]
    return document | {"method": chosen}


def with_changes(document: Document, changes: Changes) -> Document:
    changed = copy.deepcopy(document)
    if "method.name" in changes:
        _leave_method(changed, str(changes["method.name"]), has_other_data="data.source" in changes)
    if trains_on_a_task(changed) and changes.get("data.source") not in (None, changed["data"]["source"]):
        _leave_task(changed, changes)
    for key, other in _EITHER.items():
        section, _, name = other.partition(".")
        if changes.get(key) and other not in changes and isinstance(changed.get(section), dict):
            changed[section].pop(name, None)
    for key, value in changes.items():
        *path, name = key.split(".")
        if path == ["rewards"] and value is None:
            changed["rewards"].remove(_reward(changed, name, changes))
            continue
        if path[:1] == ["sweep"] and isinstance(changed.get("sweep", {}), dict):
            varied = dotted(changed.get("sweep", {})) | {key.removeprefix("sweep."): value}
            changed["sweep"] = {swept: values for swept, values in varied.items() if values is not None}
            continue
        table: Any = changed
        if path[:1] == ["rewards"]:
            if len(path) < 2 or path[2:] not in ([], ["args"]):
                raise InputError(f"{key}: address a reward's setting as rewards.NAME.weight.")
            table, path = _reward(changed, path[1], changes), path[2:]
        for part in path:
            table = table.setdefault(part, {})
            if not isinstance(table, dict):
                raise InputError(f"{key}: `{part}` is not a table. The nearest setting is {nearest_key(key)}.")
        if value is not None:
            table[name] = copy.deepcopy(value)
        elif (
            table.pop(name, None) is None
            and path not in (["args"], ["data", "options"])
            and key not in FIELDS
            and key not in TABLES
            and key != nearest_key(key)
        ):
            raise InputError(f"{key}: {why_unknown(key)}")
    return changed


def _reward(document: Document, name: str, changes: Changes) -> dict[str, Any]:
    """The reward of that name. It is added if the changes say what it calls, so a typo adds nothing."""
    rewards = document.setdefault("rewards", [])
    if not isinstance(rewards, list) or not all(isinstance(reward, dict) for reward in rewards):
        raise InputError("rewards: write each reward as a [[rewards]] table.")
    if not any(reward.get("name") == name for reward in rewards):
        is_a_class = name == changes.get("environment.name", dotted(document).get("environment.name"))
        is_implied = name == TASK_REWARD and (trains_on_a_task(document) or names_a_task(changes.get("data.source")))
        if not (is_a_class or is_implied or any(changes.get(f"rewards.{name}.{key}") for key in ("file", "function"))):
            known = ", ".join(str(reward.get("name")) for reward in rewards) or "none"
            raise InputError(
                f"rewards.{name}: no reward has that name (there are: {known}). "
                f"To add it, set rewards.{name}.file, or rewards.{name}.function for a built-in."
            )
        rewards.append({"name": name})
    named: dict[str, Any] = next(reward for reward in rewards if reward.get("name") == name)
    return named


def _leave_task(document: Document, changes: Changes) -> None:
    """Drop what was meant for the task that another source replaces."""
    for key in ("options", "levels") if names_a_task(changes["data.source"]) else TASK_KEYS:
        document["data"].pop(key, None)


def _leave_method(document: Document, next_name: str, has_other_data: bool) -> None:
    """Drop what another method has no use for, and the defaults that a resolved session spells out."""
    if (old := method_of(document)) is None:
        return
    method, new = document["method"], METHODS.get(next_name, old)
    if not old.shares_checkpoints_with(new):
        for table in (*MODEL_TABLES, "train", "rewards", "environment"):
            document.pop(table, None)
        method.clear()
    # Outside a family, each `beta` is a different quantity.
    keeps_beta = new is old or old.family == new.family != ""
    is_resolved = all(name in method for name, field in old.model_fields.items() if field.default is not None)
    for name, field in old.model_fields.items():
        is_foreign = name not in new.model_fields or (name == "beta" and not keeps_beta)
        if name in method and (is_foreign or (is_resolved and method[name] == field.default)):
            del method[name]
    if new is old or new.needs.rewards:
        return
    if old.needs.rewards:
        document.pop("curriculum", None)
    # The rewards stay, to score held-out samples, unless what they were written for is gone.
    if document.pop("environment", None) or has_other_data or not new.takes_rewards:
        document.pop("rewards", None)
        if isinstance(document.get("train"), dict):
            document["train"].pop("success", None)
