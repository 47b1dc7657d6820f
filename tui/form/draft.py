"""What the form holds: settings as they began, and the text typed over them. It knows nothing of the screen."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic.fields import FieldInfo

from engine.core.declaration import choices, setting
from engine.core.errors import InputError
from engine.methods.catalogue import METHODS
from engine.settings import Settings
from engine.settings.environment import is_own_reward
from engine.settings.keys import (
    FIELDS,
    OTHER_MODELS,
    Changes,
    as_chosen,
    flatten,
    method_fields,
    parse_value,
    with_changes,
)
from engine.settings.loading import adapter_shape, anchor_changes, changed, read_adapter_config
from engine.settings.rewards import BUILT_IN_OPTIONS, READY_MADE
from engine.settings.sweeps import arms_of
from engine.settings.tables import dotted
from sessions.editing.earlier_runs import with_sessions_as_adapters
from sessions.editing.housekeeping import named_folder
from sessions.new.files import toml_value
from sessions.new.models import architecture_of
from tui.editors.dialog import REMOVE

ADD_REWARD, RUN_NAME = "rewards", "name"
NAME_FIELD: FieldInfo = setting(
    None, "Run name", "运行名称", "Its name in the list. Unset, the preset's or the file's, and a number."
)
NAME_FIELD.annotation = str | None
# Each setting that names a model, and the one that says its architecture.
TYPE_KEYS = {"model.name": "model.type", **{key: f"{key}_type" for key in OTHER_MODELS}}
_MODEL_KEYS = {type_key: key for key, type_key in TYPE_KEYS.items()}
# With no file there is no `[environment]`.
ENVIRONMENT_FILE = "environment.file"
_BANDIT, _NO_BANDIT = "curriculum.mode", "off"


class Draft:
    def __init__(self, start: Settings, takes_name: bool = False) -> None:
        self.start, self._takes_name = start, takes_name
        self._document = as_chosen(start)
        self._typed: dict[str, str] = {}
        self._added: Changes = {}
        self._found: dict[tuple[str, str], str] = {}

    @property
    def method(self) -> str:
        return self._typed.get("method.name", self.start.method.name)

    @property
    def has_rewards(self) -> bool:
        return METHODS[self.method].takes_rewards

    @property
    def has_environment(self) -> bool:
        typed = self._typed.get(ENVIRONMENT_FILE)
        return bool(self.start.environment if typed is None else typed.strip())

    def sections(self) -> dict[str, list[str]]:
        """The keys that apply to the method as it stands."""

        def under(*tables: str) -> list[str]:
            return [key for key in FIELDS if key.partition(".")[0] in tables]

        method = METHODS[self.method]
        train = [key for key in under("train") if not method.train_keys or key.partition(".")[2] in method.train_keys]
        bandit = (under("curriculum") if self._has_bandit else [_BANDIT]) if method.needs.model else []
        environment = under("environment") if self.has_environment else [ENVIRONMENT_FILE]
        return {
            "Method": [*method_fields(self.method)],
            **({"Model": under("model", "lora"), "Data": under("data")} if method.needs.model else {}),
            **({"Environment": environment} if method.needs.model and method.needs.rewards else {}),
            "Training": [*train, "seed", *bandit, "sweep", *([RUN_NAME] if self._takes_name else [])],
            "Rewards": [*self._reward_keys(), ADD_REWARD] if self.has_rewards else [],
        }

    def field(self, key: str) -> FieldInfo:
        if key == RUN_NAME:
            return NAME_FIELD
        if key.startswith("method."):
            return method_fields(self.method)[key]
        return FIELDS["rewards.NAME.name" if key == ADD_REWARD else re.sub(r"^rewards\.[^.]+", "rewards.NAME", key)]

    def choices(self, key: str) -> list[str]:
        """Empty for a setting that is typed."""
        if key == "method.name":
            return list(METHODS)
        if key == RUN_NAME:
            return []
        spellings = [spelled(choice) for choice in choices(self.field(key))]
        return [_NO_BANDIT, *spellings] if key == _BANDIT else spellings

    def texts(self) -> dict[str, str]:
        """What each key shows: what was typed, or else what follows from the rest."""
        switch = {key: value for key, value in self.changes().items() if key in ("method.name", *self._added)}
        values = {f"train.{key}": value for key, value in METHODS[self.method].train_defaults.items()}
        values |= flatten(with_changes(self._document, switch | self._beta_reset()))
        has_lora = parse_value("lora.rank", self._typed.get("lora.rank", str(self.start.lora.rank))) != 0
        values.setdefault("train.learning_rate", METHODS[self.method].default_learning_rate(has_lora))
        texts: dict[str, str] = {}
        for key in (key for keys in self.sections().values() for key in keys):
            field = self.field(key)
            default = _NO_BANDIT if key == _BANDIT else None if field.is_required() else field.default
            texts[key] = self._typed.get(key, spelled(values.get(key, default)))
        for type_key, key in _MODEL_KEYS.items():
            if type_key in texts and type_key not in self._typed and not (texts[type_key] and key not in self._typed):
                texts[type_key] = architecture_of(texts[key].strip())
        return texts

    def is_swept(self, key: str) -> bool:
        sweep = parse_value("sweep", self._typed["sweep"]) if "sweep" in self._typed else self.start.sweep
        return isinstance(sweep, dict) and key in dotted(sweep)

    def type(self, key: str, text: str) -> None:
        self._typed[key] = text

    def was_typed(self, key: str) -> bool:
        return key in self._typed

    def take_name(self) -> str:
        """No second run can have it."""
        return self._typed.pop(RUN_NAME, "").strip()

    def add_reward(self) -> None:
        """The one typed at `ADD_REWARD`: a built-in's name, or `file.py:function`."""
        file, _, name = self._typed.get(ADD_REWARD, "").strip().rpartition(":")
        if not (name.isidentifier() if file else name in READY_MADE):
            raise InputError(f"rewards: give one of {', '.join(READY_MADE)}, or a function as file.py:name.")
        if name in self._rewards():
            raise InputError(f"rewards: there is already one named {name}.")
        self._added |= {f"rewards.{name}.file": file} if file else {f"rewards.{name}.function": name}
        del self._typed[ADD_REWARD]

    def changes(self) -> Changes:
        """Typing that does not apply to the method is left out, and comes back if the method does."""
        shown = {key for keys in self.sections().values() for key in keys} - {ADD_REWARD, RUN_NAME}
        typed = {key: parse_value(key, text) for key, text in self._typed.items() if key in shown}
        changes = self._beta_reset() | (self._added if self.has_rewards else {}) | typed
        if self.method == self.start.method.name:
            changes.pop("method.name", None)
        if changes.get(_BANDIT) == _NO_BANDIT:
            changes = {key: value for key, value in changes.items() if key != _BANDIT} | {"curriculum": None}
        if ENVIRONMENT_FILE in changes and not self.has_environment:
            del changes[ENVIRONMENT_FILE]
            changes |= {"environment": None} if self.start.environment else {}
        for key, type_key in TYPE_KEYS.items():
            if key in typed and type_key not in typed:
                changes[type_key] = None  # An override that the start had was for another model.
        for name in [name for name in self._rewards() if typed.get(f"rewards.{name}.weight") == REMOVE]:
            changes = {key: value for key, value in changes.items() if not key.startswith(f"rewards.{name}.")}
            changes |= {f"rewards.{name}": None} if any(each.name == name for each in self.start.rewards) else {}
        return anchor_changes(self._with_earlier_runs(changes), Path.cwd())

    def settings(self) -> Settings:
        return changed(self.start, self.changes())

    def problems(self) -> dict[str, str]:
        """By the key that each begins with."""
        try:
            arms_of(self.settings())
            if name := self._typed.get(RUN_NAME, "").strip():
                named_folder(name)
        except InputError as error:
            return {problem.partition(":")[0]: problem for problem in reversed(error.args)}
        return {}

    @property
    def _has_bandit(self) -> bool:
        kept = self.start.curriculum and (METHODS[self.method].needs.rewards or not self.start.method.needs.rewards)
        return self._typed[_BANDIT] != _NO_BANDIT if _BANDIT in self._typed else bool(kept)

    def _with_earlier_runs(self, changes: Changes) -> Changes:
        """A session that is named as a model is looked up once, and an adapter brings its own shape."""
        for key in ("model.adapter", *OTHER_MODELS):
            if isinstance(name := changes.get(key), str):
                if (key, name) not in self._found:
                    self._found[key, name] = name
                    with suppress(InputError):
                        self._found[key, name] = with_sessions_as_adapters({key: name}, {"model.name": ""})[key]
                changes[key] = self._found[key, name]
        if adapter := changes.get("model.adapter"):
            with suppress(InputError):
                shape = adapter_shape(read_adapter_config(Path(adapter)))
                return {f"lora.{key}": value for key, value in shape.items()} | changes
        return changes

    def _beta_reset(self) -> Changes:
        """Another method gets its own `beta`, unless one was typed."""
        return {"method.beta": None} if self.method != self.start.method.name else {}

    def _rewards(self) -> dict[str, dict[str, Any]]:
        switch = {"method.name": self.method} if self.method != self.start.method.name else {}
        return {each["name"]: each for each in with_changes(self._document, switch | self._added).get("rewards", [])}

    def _reward_keys(self) -> list[str]:
        keys = []
        for name, reward in self._rewards().items():
            own = ("file",) if "file" in reward else BUILT_IN_OPTIONS.get(reward.get("function", name), ())
            own = () if is_own_reward(reward.get("function")) else own  # Its file is the environment's.
            keys += [f"rewards.{name}.{option}" for option in ("weight", *own)]
        return keys


def spelled(value: Any) -> str:
    """As it would be typed after `--set KEY=`."""
    if isinstance(value, str):
        return value if value.isprintable() else json.dumps(value, ensure_ascii=False)
    return "" if value is None else toml_value(value)
