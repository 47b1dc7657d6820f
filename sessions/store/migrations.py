"""Everything that sessions stored by earlier releases need. No other module knows their layout.

The journal is never rewritten. It is migrated in memory as it is read, so a read-only session opens too. What had to be
inferred from the logs and the inputs is recorded when the run next trains, and from then on is not inferred again.
"""

import re
from collections.abc import Iterable, Sized
from contextlib import suppress
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

from engine.core.control import Control
from engine.core.errors import InputError
from engine.core.limits import MOST_ROW_CHARACTERS
from engine.core.progress import watched
from engine.core.text_files import open_text
from engine.data.column_names import EXTRA_NAMES, USUAL_NAMES, plain
from engine.data.fingerprints import Fingerprints, folder_fingerprints, stored_folder
from engine.settings import DataSettings, ModelSettings, Settings
from engine.settings.keys import REMOVED, Changes, Document, with_changes
from engine.settings.loading import other_models, validate
from engine.settings.partition import Partition
from engine.settings.tables import dotted, method_of
from sessions.store.logs import Row, StepLog

EVENT = "migrated"
# How a session behaved before these settings existed.
_BEFORE_THE_SETTING = {"images": False, "max_characters": MOST_ROW_CHARACTERS}
# The tokens by which mlx-lm tells that a model can think.
_THINK_TOKEN = re.compile(rb'"(<think>|<longcat_think>|<\|think:start\|>|<\|channel>|<\|end_of_msg\|>)"')


class Migration:
    """Of one session, as its journal's `entries` stand. For a session of this release it changes nothing."""

    def __init__(self, entries: list[Row], rollouts: StepLog, held_out: StepLog, source: str) -> None:
        self._rollouts, self._held_out, self._source = rollouts, held_out, source
        self._revisions = [entry for entry in entries if "settings" in entry]
        self._inputs = [entry for entry in entries if entry["event"] == "inputs"]
        # The last settings that an earlier release wrote, if one wrote any.
        self._old = next((each["settings"] for each in self._revisions[::-1] if _is_old(each["settings"])), None)
        recorded = next((entry for entry in reversed(entries) if entry["event"] == EVENT), None)
        self._changes: Changes = recorded["assumed"] if recorded else self._infer(self._old) if self._old else {}
        self.is_needed = self._old is not None
        self.is_pending = self.is_needed and not (recorded and recorded["is_complete"])

    def record(self, is_complete: bool) -> Row:
        """The details of the journal's entry."""
        return {"assumed": self._changes, "is_complete": is_complete}

    def settings(self, stored: Document, written: Document | None = None) -> Document:
        """A revision's `stored` settings in today's terms, or else the `session.toml` that was `written` with them."""
        document = stored if written is None else written
        of_text = [each["name"] for each in stored.get("rewards", []) if "rubric" in each and "show_images" not in each]
        if of_text and isinstance(rewards := document.get("rewards"), list):
            document = document | {"rewards": [_without_images(each, of_text) for each in rewards]}
        if (method := method_of(stored)) and not method.takes_rewards and stored.get("rewards"):  # They were ignored.
            document = document | {"rewards": []}
        if "data" in stored and "pause_on" not in stored["train"] and isinstance(document.get("train", {}), dict):
            document = document | {"train": {"pause_on": []} | document.get("train", {})}  # Nothing paused it unasked.
        if not (_is_old(stored) and isinstance(document.get("data"), dict)):
            return document
        document = _without_removed(document)
        given = dotted(document)
        lacking = {
            key: each for key, each in self._changes.items() if key not in given and key.split(".")[0] in document
        }
        return with_changes(document, lacking)

    def partition(self, recorded: Partition | None, has_begun: bool) -> Partition:
        """Rows were divided by their numbers, and that was not recorded."""
        if recorded is None and has_begun:
            from engine.data.prompt_keys import LoggedKeys

            digests = [each for entry in self._inputs if (each := entry["digests"].get("data.source"))]
            evaluated = {LoggedKeys.of_logged(row).prompt for row in self._held_out.rows()}
            recorded = Partition(held_out=sorted(evaluated), by_position=list(digests[-1].values()) if digests else [])
        ignores = self._old is not None and not self._old["data"].get("use_validation_file")
        return (recorded or Partition()).model_copy(update={"ignores_validation_file": ignores})

    def describe_misreading(self, current: DataSettings, settings: Settings, control: Control) -> str:
        """How the rows would now be read otherwise than they were, in a sentence; empty if they would not.

        `current` is the session's `[data]`, and `settings` are those that its trainer is built from.
        """
        from engine.data.dataset import load_dataset
        from engine.data.prompt_keys import LoggedKeys

        def key(prompt: Any, images: Sized) -> str:
            return LoggedKeys.of(prompt, [""] * len(images), {}).prompt

        if self._old is None or current != validate(self.settings(self._old)).data:  # A fork has brought other data.
            return ""
        examples = load_dataset(settings.pinned_data, control, settings.method, settings.partition).train.examples
        # What `reset` returns is added to the prompt, so an episode's is in no row.
        logged = [] if settings.environment else self._rollouts.between(self._first_step_on_these_rows(), None)
        lacking = {key(row["prompt"], row.get("images", [])): row["step"] for row in logged if row["prompt"]}
        if not lacking:
            unread = self._unread_columns([vars(examples[0])], settings)
            shown = [name for name in unread if name not in (*(current.columns.ignore or ()), *examples.unused_columns)]
            return f"Tiller now shows the model the column '{shown[0]}', and did not before." if shown else ""
        for index in watched(range(examples.size), control, "checking the rows", examples.size):
            example = examples[index]
            lacking.pop(key(example.prompt, example.images), None)
            if not lacking:
                return ""
        return f"Tiller now reads a row of step {min(lacking.values())} as another prompt than it did then."

    def _infer(self, old: Document) -> Changes:
        """The settings under which the run goes on as it began."""
        settings, data = validate(_without_removed(old), self._source), old["data"]
        rows, places = list[Row](), 2 * len(settings.data.parts())
        with suppress(InputError):  # A damaged log must not keep the session from opening.
            rows += chain(*self._rollouts.samples(self._first_step_on_these_rows(), places, 2))
            rows += filter(None, [self._held_out.last()])
        assumed: Changes = {}
        if unread := self._unread_columns(rows, settings):
            assumed["data.columns.ignore"] = unread
        is_text = not (settings.lora.vision or any(row.get("images") for row in rows))
        if data.get("thinking", "mlx-lm") == "mlx-lm" and is_text and (thinks := _thinks(settings)) is not None:
            assumed["data.template_options.enable_thinking"] = thinks
        if data.get("encoding", "western") == "western" and _is_csv_in_a_code_page(settings.data.source):
            assumed["data.encoding"] = "cp1252"
        if settings.environment and settings.environment.name and self._began_before_partitions:
            assumed["environment.respond"] = "hook"
        return assumed

    @property
    def _began_before_partitions(self) -> bool:
        return not self._inputs or "partition" not in self._inputs[0]

    def _first_step_on_these_rows(self) -> int:
        """Since the last fork onto other data or another method, and the last change of data that was accepted."""
        steps = [0, *(entry["step"] + 1 for entry in self._inputs if not entry["digests"])]
        for earlier, later in pairwise(self._revisions):
            before, after = earlier["settings"], later["settings"]
            has_other_data = _is_old(after) and _data_of(before) != _data_of(after)
            if has_other_data or before["method"]["name"] != after["method"]["name"]:
                steps.append(later["step"])
        return int(max(steps))

    def _unread_columns(self, logged: list[Row], settings: Settings) -> list[str]:
        """Those of the logged rows that are recognised today, and were not when the run began."""
        takes_extras = bool(self._old and self._old["data"].get("extra_columns"))
        if takes_extras and not self._began_before_partitions:
            return []
        unread, read = set[str](), set[str]()
        for names in {tuple(row["columns"]) for row in logged}:  # Each source of a mixture has its own.
            rows = [row for row in logged if tuple(row["columns"]) == names]
            with suppress(InputError):
                passed_over = _passed_over(rows, settings, takes_extras)
                unread, read = unread | passed_over, read | (set(names) - passed_over)
        return sorted(unread - read)


def with_success(figures: Row, settings: Settings) -> Row:
    """An evaluation did not say which reward its pass@1 counts."""
    if "pass_at_1" not in figures or "success" in figures:
        return figures
    return figures | {"success": settings.named_success or next(iter(settings.reward_names), None)}


def date_begun(created: Row) -> str:
    """The journal's first entry had only a time, in UTC."""
    return str(created.get("date") or created["time"].partition("T")[0])


def commits_by_digest(digests: Fingerprints, settings: Settings) -> dict[str, str]:
    """Commits were not recorded, but the digests of a model's files tell which of the cached copies it was."""
    commits = {}
    for key, name in {"model.name": settings.model.name, **other_models(settings)}.items():
        if key in digests and not Path(name).is_absolute():
            from huggingface_hub import constants
            from huggingface_hub.file_download import repo_folder_name

            snapshots = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=name, repo_type="model"), "snapshots")
            for folder in sorted(snapshots.glob("*")):
                if digests[key].items() <= folder_fingerprints(folder).items():
                    commits[ModelSettings(name=name).hub_key] = folder.name
                    break
    return commits


def adapter_config(values: Row, settings: Settings, weights: Iterable[str]) -> Row:
    """A checkpoint's `values` did not say what its adapter is on, so that is read from the names of its weights."""
    if config := values.get("adapter_config"):
        return dict(config)
    if not (lora := settings.lora).rank:
        return {"fine_tune_type": "full"}
    names = list(weights)
    keys, blocks = sorted({name.rpartition(".")[0] for name in names if ".lora_" in name}), -1
    if not (values.get("with_images") or lora.vision):
        places = [match.groups() for layer in keys if (match := re.search(r"\.(\d+)\.(.+)", layer))]
        keys, blocks = sorted({inner for _, inner in places}), len({block for block, _ in places})
    parameters = {"rank": lora.rank, "scale": lora.alpha / lora.rank, "dropout": 0.0, "keys": keys}
    kind = "dora" if any(name.endswith(".m") for name in names) else "lora"
    return {"fine_tune_type": kind, "num_layers": blocks, "lora_parameters": parameters}


def _is_old(stored: Document) -> bool:
    return "data" in stored and (
        "extra_columns" in stored["data"] or not _BEFORE_THE_SETTING.keys() <= stored["data"].keys()
    )


def _without_removed(document: Document) -> Document:
    kept = {
        name: value
        for name, value in document["data"].items()
        if f"data.{name}" not in REMOVED and (name, value) != ("encoding", "western")
    }
    return document | {"data": _BEFORE_THE_SETTING | kept}


def _data_of(old: Document) -> object:
    return DataSettings(**_without_removed(old)["data"]), bool(old["data"].get("extra_columns"))


def _without_images(reward: Any, judges: list[str]) -> Any:
    is_one = isinstance(reward, dict) and "rubric" in reward and reward.get("name") in judges
    return {"show_images": False} | reward if is_one else reward


def _passed_over(logged: list[Row], settings: Settings, takes_extras: bool) -> set[str]:
    """A row had one column of images, and only `context`, `history` and Alpaca's `input` joined its prompt."""
    from engine.data.rows.columns import find_roles
    from engine.data.rows.questions import may_join_the_prompt

    data, rows = settings.data, [row["columns"] for row in logged]
    names, named = list(rows[0]), {plain(name.partition(".")[0]) for name in data.columns.named.values()}
    image, pictures = _image_columns(rows, data, any(row.get("images") for row in logged))
    unread = set(pictures) - {image}
    if not takes_extras:
        extras = {name.partition(".")[0] for name in chain(*EXTRA_NAMES.values())}
        unread |= {name for name in names if plain(name) in extras}
    unread = {name for name in unread if plain(name) not in named}
    rows = [
        {name: "logged.png" if name == image else row[name] for name in names if name not in unread} for row in rows
    ]
    roles = find_roles(list(rows[0]), data.reading(data.label), rows, settings.method.needs.rows)
    unread |= {name for name in names if may_join_the_prompt(name) and name not in roles.values()}
    is_alpaca = plain(roles["prompt"] or "") == "instruction"
    return {name for name in unread if not (is_alpaca and plain(name) in ("input", "history"))}


def _image_columns(rows: list[Row], data: DataSettings, has_images: bool) -> tuple[str | None, list[str]]:
    """The one that was shown, and all that may hold images. The log has None in place of an embedded image."""
    from engine.data.column_names import is_known_name
    from engine.data.images import looks_like_image
    from engine.data.rows.image_columns import holds_images, may_name_images

    def is_one(name: str) -> bool:
        values = [row[name] for row in rows]
        if all(value is None or (isinstance(value, list) and not any(value)) for value in values):
            return may_name_images(name) or (has_images and not is_known_name(name))
        return any(holds_images(name, value) or (has_images and looks_like_image(value)) for value in values)

    pictures = [name for name in rows[0] if data.images and is_one(name)]
    pictures = [name for name in pictures if may_name_images(name) or not is_known_name(name)]
    wanted = [plain(data.columns.image)] if data.columns.image else USUAL_NAMES["image"]
    usual = [name for each in wanted for name in pictures if plain(name) == each]
    return next(iter(usual + pictures if has_images else usual), None), pictures


def _thinks(settings: Settings) -> bool | None:
    """mlx-lm turned thinking on for every model that has the tokens for it. None if the template has no such switch."""
    if settings.model.name.startswith("bundled:"):
        return None
    folder = stored_folder(settings.model, settings)
    if not (folder.is_absolute() and folder.is_dir()):  # Nearly every model with the switch has the tokens.
        return True
    templates = (file for pattern in ("chat_template.*", "tokenizer_config.json") for file in folder.glob(pattern))
    if not any(b"enable_thinking" in file.read_bytes() for file in templates):
        return None
    return any(_THINK_TOKEN.search(file.read_bytes()) for file in folder.glob("*token*.json"))


def _is_csv_in_a_code_page(source: object) -> bool:
    """Whatever was not Unicode was read as Windows-1252."""
    if not (isinstance(source, str) and source.lower().endswith((".csv", ".tsv", ".txt")) and Path(source).is_file()):
        return False
    try:
        with open_text(Path(source)) as file:
            while file.read(1 << 20):
                pass
            return not file.encoding.startswith("utf")
    except InputError:
        return True
