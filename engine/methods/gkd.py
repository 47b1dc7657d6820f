"""Generalised knowledge distillation (Agarwal et al. 2024)."""

from typing import Literal

from engine.core.declaration import setting
from engine.core.randomness import stream
from engine.core.records import Group, Metrics
from engine.methods import fields
from engine.methods.base import Needs, Sampling, SamplingMethod
from engine.methods.metrics import token_mean


class Gkd(SamplingMethod):
    needs = Needs(images=False)
    learner = "engine.learners.gkd:GkdLearner"
    curves = ("divergence", "held_out_divergence", "length", "grad_norm")

    name: Literal["gkd"]
    teacher_model: str = setting(
        ..., "Teacher", "教师模型", "A hub id or folder, with the student's vocabulary.", min_length=1
    )
    teacher_model_type: str | None = fields.model_type("Teacher type", "教师模型类型")
    beta: float = setting(
        0.5, "Beta", "Beta 系数", "0 is KL(teacher ‖ student), and 1 is KL(student ‖ teacher).", ge=0, le=1
    )
    lmbda: float = setting(
        0.5, "Own samples", "自采样比例", "The chance that a step trains on the student's samples.", ge=0, le=1
    )
    temperature: float = fields.temperature(0.9)
    max_completion_length: int = fields.completion_limit(512)

    def sampling_at(self, seed: int, step: int) -> Sampling | None:
        return self.sampling if stream(seed, "own samples", step).random() < self.lmbda else None

    @property
    def why_rows_need_responses(self) -> str | None:
        return "unless it trains on its own samples alone. Add one, or set method.lmbda = 1" if self.lmbda < 1 else None

    def response_details(self, index: int, is_desirable: bool) -> Metrics:
        return {"source": "data"}

    def sample_details(self) -> Metrics:
        return {"source": "student"}

    def metrics(self, groups: list[Group]) -> Metrics:
        own = sum(group.rollouts[0].details["source"] == "student" for group in groups) / len(groups)
        return {"divergence": token_mean(groups, "divergence"), "own_samples": own}
