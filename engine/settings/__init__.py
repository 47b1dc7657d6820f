"""Every setting, declared once. Validation, `--set`, the app's form and the reference derive from it."""

from engine.settings.data import DataSettings
from engine.settings.rewards import RewardSettings
from engine.settings.tables import FORMAT, CurriculumSettings, LoraSettings, ModelSettings, Settings, TrainSettings

__all__ = [
    "FORMAT",
    "CurriculumSettings",
    "DataSettings",
    "LoraSettings",
    "ModelSettings",
    "RewardSettings",
    "Settings",
    "TrainSettings",
]
