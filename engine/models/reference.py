"""The models of a run: the policy, and those that its method consults."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from engine.core.control import Control
from engine.models.frozen import load_frozen
from engine.models.load import load_policy
from engine.models.policy import Policy
from engine.settings import Settings


@dataclass(frozen=True)
class Models:
    policy: Policy
    ref_model: Policy | None = None
    teacher_model: Policy | None = None

    @classmethod
    def load(cls, settings: Settings, with_images: bool, control: Control) -> "Models":
        policy = load_policy(settings, control, with_images)
        keys = [key for key in ("ref_model", "teacher_model") if key in settings.method.other_models]
        return cls(policy, **{key: load_frozen(settings, key, policy, with_images, control) for key in keys})

    def reference(self) -> AbstractContextManager[Policy]:
        """`method.ref_model`, or else the policy with its starting weights, which under LoRA is no second copy."""
        return nullcontext(self.ref_model) if self.ref_model else self.policy.as_reference()
