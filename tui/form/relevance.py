"""Which of a method's settings the form shows: the essentials, all that apply, or those that a filter finds."""

import re
from dataclasses import dataclass
from pathlib import Path

from engine.data.sources import TASKS
from engine.methods.base import RowKind
from engine.methods.catalogue import METHODS
from engine.settings.ranges import extra
from engine.settings.tables import ADDITION_TASK
from tui.form.draft import ADD_REWARD, RUN_NAME, TYPE_KEYS, Draft, spelled
from tui.form.models import is_text_only

_ESSENTIALS = re.compile(
    rf"{ADD_REWARD}|{RUN_NAME}|rewards\..*|model\.name|lora\.rank|data\.source|curriculum\.mode"
    r"|method\.(name|beta|temperature|num_generations|max_completion_length|teacher_model|environment|lmbda|kl_coef)"
    r"|train\.(learning_rate|steps|batch_size|eval_every|success)"
)
_ESSENTIALS_OF_EPISODES = re.compile(r"environment\.(file|name|tools|max_turns|timeout)")
_OF_IMAGES = (
    *("lora.vision", "lora.language", "data.image_splitting", "data.max_pixels", "data.columns.image"),
    "train.image_cache_mb",
)
_OF_LEARNABILITY = ("success", "success_range", "initial_score", "decay", "temperature", "exploration")


@dataclass
class View:
    """A filter looks through every setting that applies."""

    shows_all: bool = False
    wanted: str = ""

    def sections(self, draft: Draft, texts: dict[str, str], needed: set[str]) -> dict[str, list[str]]:
        """`needed` are shown whatever else holds. So is a setting that has been given a value."""
        idle, words = _idle_keys(draft, texts), self.wanted.lower().split()

        def is_shown(key: str) -> bool:
            is_given = draft.was_typed(key) or (key not in TYPE_KEYS.values() and texts[key] != _default(draft, key))
            if words:
                return (is_given or key not in idle) and all(word in _names(draft, key) for word in words)
            if key in needed or draft.was_typed(key) or (key == "sweep" and is_given):
                return True
            is_essential = _ESSENTIALS.fullmatch(key) or (
                draft.has_environment and _ESSENTIALS_OF_EPISODES.fullmatch(key)
            )
            return (is_given or key not in idle) and (self.shows_all or bool(is_essential))

        sections = {name: list(filter(is_shown, keys)) for name, keys in draft.sections().items()}
        return {name: keys for name, keys in sections.items() if keys}


def _default(draft: Draft, key: str) -> str:
    field = draft.field(key)
    return "" if field.is_required() else spelled(field.default)


def _names(draft: Draft, key: str) -> str:
    field = draft.field(key)
    return f"{key} {key.replace('_', ' ')} {field.title} {extra(field, 'label_zh')}".lower()


def _idle_keys(draft: Draft, texts: dict[str, str]) -> set[str]:
    """Those that would change nothing, given the others."""
    method, source, mode = METHODS[draft.method], texts.get("data.source", ""), texts.get("curriculum.mode")
    rows, samples = method.needs.rows, "temperature" in method.model_fields
    is_local = source in TASKS or source.startswith("bundled:") or Path(source).is_absolute()
    idle_if = {
        _OF_IMAGES: not method.needs.images or source == ADDITION_TASK or is_text_only(texts.get("model.name", "")),
        ("lora.alpha", "lora.target_modules", "lora.layers", "lora.dropout", "model.quantize"): texts.get("lora.rank")
        == "0",
        ("model.revision",): texts.get("model.name", "").startswith(("/", "bundled:")),
        ("data.revision", "data.subset"): is_local,
        ("data.encoding", "data.use_validation_file", "data.extra_columns"): source in TASKS,
        tuple(key for key in texts if key.startswith("data.columns.")): source in TASKS,
        ("data.max_length", "data.columns.completion"): method.needs.rewards,
        ("data.columns.chosen",): rows is RowKind.PROMPTS,
        ("data.columns.rejected",): rows not in (RowKind.PAIRS, RowKind.LABELS),
        ("data.columns.label",): rows not in (RowKind.RESPONSES, RowKind.LABELS),
        ("data.columns.text",): rows is not RowKind.RESPONSES,
        ("train.success", "train.eval_samples", "data.conversational"): not method.needs.rewards,
        ("train.eval_temperature",): method.needs.model and not samples,
        ("method.reward_model_weight",): not texts.get("method.reward_model"),
        ("method.max_resample_times",): texts.get("method.dynamic_sampling") != "true",
        ("data.map_include",): not texts.get("data.map"),
        ("train.min_learning_rate",): texts.get("train.lr_schedule") == "constant",
        ("train.report_groups_every",): not texts.get("train.report_to"),
        ("method.track_kl",): texts.get("method.beta") not in ("0", "0.0"),
        ("curriculum.target",): mode != "target-only",
        tuple(f"curriculum.{key}" for key in _OF_LEARNABILITY): mode != "learnability",
    }
    unnamed = {type_key for key, type_key in TYPE_KEYS.items() if not texts.get(key)}
    return unnamed.union(*(keys for keys, holds in idle_if.items() if holds))
