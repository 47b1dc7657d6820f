"""Every setting, declared once. Validation, `--set`, the app's form and the reference derive from it."""

from engine.methods.catalogue import GroupMethod
from engine.settings.rewards import RewardSettings
from engine.settings.tables import (
    FORMAT,
    CurriculumSettings,
    DataSettings,
    LoraSettings,
    ModelSettings,
    Settings,
    TrainSettings,
)

__all__ = [
    "FORMAT",
    "CurriculumSettings",
    "DataSettings",
    "GroupMethod",
    "LoraSettings",
    "ModelSettings",
    "RewardSettings",
    "Settings",
    "TrainSettings",
]
