"""What "New run from my data" offers at each step, and the settings that come of the answers."""

import contextlib
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from engine.data.formats.text_formats import DATA_SUFFIXES, suffix_of
from engine.data.survey import Fit
from engine.settings import RewardSettings, Settings
from engine.settings.keys import Changes, with_changes
from engine.settings.loading import anchor_changes, validate
from engine.settings.rewards import READY_MADE
from tui.form.models import is_text_only, suggested_models

METHOD_SUMMARIES = {
    "grpo": "Samples several answers, and learns from their rewards.",
    "gspo": "As grpo, with one ratio for a whole answer.",
    "dapo": "As grpo, with a wider upper clip and no KL.",
    "dr_grpo": "As grpo, without its bias toward long answers.",
    "cispo": "As grpo, with clipped weights in place of clipped updates.",
    "sft": "Imitates the responses.",
    "dpo": "Prefers the chosen response of each pair.",
    "cpo": "As dpo, with no reference model.",
    "simpo": "As dpo, by mean log-probability and with no reference.",
    "orpo": "Imitates the chosen response, and avoids the rejected.",
    "kto": "Learns from responses labelled true or false.",
    "gkd": "Learns from a larger model, token by token.",
    "ppo": "Learns from rewards, with a critic.",
    "reward": "Trains a reward model on the pairs.",
}
REWARD_SUMMARIES = {
    "final_number": "1 if it ends on the answer's number.",
    "exact_match": "1 if it equals the answer.",
    "math_verify": "1 if it is mathematically equal to the answer.",
    "cer": "The share of the answer's characters that it gets right.",
    "ocr_combined": "Mostly cer, with a bonus for an exact match.",
    "latex": "As cer, for formulas.",
    "length": "1 for up to 100 characters, and less beyond.",
}
_DATA_SUFFIXES = (*DATA_SUFFIXES, ".zip")
_MOST_LISTED = 500


@dataclass
class Answers:
    source: str = ""
    method: str = ""
    model: str = ""
    teacher: str = ""
    rewards: list[str] = field(default_factory=list)

    def settings(self, fit: Fit) -> Settings:
        changes: Changes = {"model.name": self.model, "data.source": self.source, "method.name": self.method}
        if self.teacher:
            changes |= {"method.teacher_model": self.teacher} | ({} if fit.has_responses else {"method.lmbda": 1.0})
        for reward in self.rewards:
            file, _, name = reward.rpartition(":")
            changes |= {f"rewards.{name}.file": file} if file else {f"rewards.{name}.function": name}
        return validate(with_changes({}, anchor_changes(changes, Path.cwd())))


def paths_like(typed: str) -> list[str]:
    """The data files and folders whose path begins so. A folder's ends in `/`."""
    folder, slash, start = typed.rpartition("/")
    with contextlib.suppress(OSError, ValueError, RuntimeError):
        inside = (
            each for each in Path(folder + slash).expanduser().iterdir() if each.name.lower().startswith(start.lower())
        )
        shown = (each for each in inside if start.startswith(".") or not each.name.startswith("."))
        kept = islice((each for each in shown if suffix_of(each) in _DATA_SUFFIXES or each.is_dir()), _MOST_LISTED)
        return sorted(
            (f"{folder}{slash}{each.name}{'/' * each.is_dir()}" for each in kept),
            key=lambda name: (name.endswith("/"), name),
        )
    return []


def models_for(fit: Fit) -> list[str]:
    return sorted(suggested_models(), key=lambda name: is_text_only(name) == fit.has_images)


def rewards_for(fit: Fit) -> list[str]:
    """Without answers, only those that compare with none."""
    names = [name for name in REWARD_SUMMARIES if name in READY_MADE]
    free = [name for name in names if (each := RewardSettings(name=name)) and not (each.needs_answer or each.file)]
    return names if fit.has_answers else free
