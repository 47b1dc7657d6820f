"""The GSPO lab: four responses, few enough to follow by hand. `[[rewards]]` replace its own reward."""

from typing import Any, ClassVar, Literal

from engine.core.declaration import setting
from engine.methods.base import EXPERIMENT_TRAIN_KEYS, Method, Needs


class GspoLab(Method):
    needs = Needs(model=False, rewards=True)
    trainer = "engine.experiments.lab:LabTrainer"
    writes = False
    layout = "lab"
    curves = ("objective", "exact_expected_reward", "flat_fraction", "grad_norm")
    train_keys = EXPERIMENT_TRAIN_KEYS
    # The first step shows the state before any update.
    train_defaults: ClassVar[dict[str, Any]] = {
        "learning_rate": 0.5,
        "steps": 6,
        "eval_every": 0,
        "checkpoint_every": 1,
    }
    best_metric = ("exact_expected_reward", 1)
    export_file = "report.json"

    name: Literal["gspo_lab"]
    epsilon: float = setting(0.2, "Ratio clip", "比率裁剪", "Ratios are clipped to 1 ± this.", ge=0, le=1)

    @property
    def subject(self) -> str:
        return "two binary decisions"
