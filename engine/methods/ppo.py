"""PPO (Schulman et al. 2017). Its value head sits on the policy's own hidden states."""

from typing import Literal

from engine.core.declaration import setting
from engine.methods import fields
from engine.methods.base import Needs, RewardedMethod
from engine.methods.metrics import SAMPLE_CURVES

VALUE_HEAD = "value_head"


class Ppo(RewardedMethod):
    needs = Needs(rewards=True, reference=True, images=False, head=VALUE_HEAD)
    learner = "engine.learners.ppo:PpoLearner"
    curves = ("reward", "value_loss", "evaluation", *SAMPLE_CURVES, "value", "explained_variance", "policy_loss")

    name: Literal["ppo"]
    temperature: float = fields.temperature(0.9)
    num_generations: int = fields.generations(1, least=1)
    max_completion_length: int = fields.completion_limit(512)
    ref_model: str | None = fields.ref_model()
    ref_model_type: str | None = fields.ref_model_type()
    num_ppo_epochs: int = setting(4, "Epochs", "PPO 轮数", "Updates made on each sampled batch.", ge=1)
    kl_coef: float = setting(0.05, "KL weight", "KL 系数", "Weight of each token's KL penalty in its reward.", ge=0)
    cliprange: float = setting(0.2, "Ratio clip", "比率裁剪", "Ratios are clipped to 1 ± this.", ge=0, le=1)
    cliprange_value: float = setting(0.2, "Value clip", "价值裁剪", "Values are clipped to the old ones ± this.", ge=0)
    vf_coef: float = setting(0.1, "Value weight", "价值损失权重", "Weight of the value loss.", ge=0)
    gamma: float = setting(1.0, "Discount", "折扣因子", "Per token.", ge=0, le=1)
    lam: float = setting(0.95, "GAE lambda", "GAE 系数", "0 trusts the value head, and 1 the rewards.", ge=0, le=1)
