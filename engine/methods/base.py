"""What a method declares. The step, the checks and the app ask the method, and never which one it is."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any, ClassVar

from pydantic import field_validator

from engine.core.declaration import Table, setting
from engine.core.records import Group, Metrics, Rollout
from engine.methods import fields
from engine.methods.fields import LOSS_BASES, LOSS_MODIFIERS, LossScale
from engine.methods.metrics import rollout_metrics, spread_metrics

# The name under which a reward model's score stands among the rewards.
REWARD_MODEL = "reward_model"
# The settings that name a model to load beside the policy. Each has a `_type` setting too.
OTHER_MODELS = ("ref_model", REWARD_MODEL, "teacher_model")
EXPERIMENT_TRAIN_KEYS = (
    *("learning_rate", "steps", "checkpoint_every", "checkpoint_minutes", "on_disconnect", "eval_every", "pause_every"),
    *("keep_checkpoints", "report_to"),
)


class RowKind(StrEnum):
    """What a method must find in each row of its data."""

    PROMPTS = "a prompt"
    RESPONSES = "a response to learn"
    PAIRS = "a chosen and a rejected response"
    LABELS = "a response with a true or false label"


@dataclass(frozen=True)
class Needs:
    """A method with no `model` has no `[model]`, `[lora]`, `[data]` or `[curriculum]`."""

    rows: RowKind = RowKind.PROMPTS
    model: bool = True
    rewards: bool = False
    reference: bool = False
    images: bool = True
    # A scalar head that trains with the model, by the name that it has in checkpoints and exports.
    head: str | None = None


@dataclass(frozen=True)
class Sampling:
    temperature: float
    max_length: int
    copies: int = 1
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    stop: tuple[str, ...] = ()


class Method(Table):
    needs: ClassVar[Needs]
    # Code is named, and not imported, since reading a session must not load MLX.
    trainer: ClassVar[str] = "engine.training.step:LanguageTrainer"
    learner: ClassVar[str] = ""
    # The loss, where one learner serves several methods.
    objective: ClassVar[str] = ""
    # The methods of a family give the same meaning and order to the settings that they share.
    family: ClassVar[str] = ""
    # Whether what it trains can answer a prompt.
    writes: ClassVar[bool] = True
    # Whether it may have `[[rewards]]`. Unless it `needs` them, they only score its held-out samples.
    takes_rewards: ClassVar[bool] = True
    # The `[train]` settings that it reads, if not all, and where it has defaults of its own.
    train_keys: ClassVar[tuple[str, ...] | None] = None
    train_defaults: ClassVar[dict[str, Any]] = {}
    # The default rate, with LoRA and with full weights. docs/results.md has the measurements behind them.
    learning_rates: ClassVar[tuple[float, float]] = (1e-4, 1e-5)
    # The held-out metric by which a checkpoint is the best, and whether more of it is better (1) or worse (-1).
    best_metric: ClassVar[tuple[str, int]] = ("loss", -1)
    # The name of its export, where that is a single file.
    export_file: ClassVar[str | None] = None
    # What its reward functions are given, how the app draws its groups, and the curves in the order they are paged.
    reward_input: ClassVar[str] = "completions"
    layout: ClassVar[str] = "rollouts"
    curves: ClassVar[tuple[str, ...]]

    name: str = setting(..., "Method", "方法", "What the model is trained on, and with which loss.")

    @property
    def subject(self) -> str:
        """What it trains on, if it has no model."""
        return ""

    @property
    def sampling(self) -> Sampling | None:
        """None if it learns from the data's responses alone."""
        return None

    def sampling_at(self, seed: int, step: int) -> Sampling | None:
        return self.sampling

    @property
    def scores_samples(self) -> bool:
        return self.needs.rewards and self.needs.model

    @property
    def why_rows_need_responses(self) -> str | None:
        """Where that depends on a setting, and so is not said by `needs.rows`."""
        return None

    @property
    def loss_base(self) -> str:
        return "last_round"

    @property
    def loss_modifiers(self) -> list[str]:
        return []

    @property
    def other_models(self) -> dict[str, str]:
        return {key: name for key in OTHER_MODELS if (name := vars(self).get(key))}

    @property
    def reward_model_weights(self) -> dict[str, float]:
        return {}

    def advantages(self, totals: list[float | None]) -> Sequence[float | None]:
        """Of a group's completions, from their weighted rewards. One that no reward scored has None."""
        return [None] * len(totals)

    def step_advantages(self, groups: list[list[Rollout]], weights: dict[str, float]) -> list[Sequence[float | None]]:
        return [self.advantages([rollout.counted_reward for rollout in group]) for group in groups]

    def trains_on(self, rollout: Rollout) -> bool:
        """Of one that it sampled."""
        return True

    @property
    def has_reference(self) -> bool:
        return self.needs.reference

    @property
    def compares_completions(self) -> bool:
        """Whether it scores several of one prompt, which may then tie."""
        return bool(self.scores_samples and self.sampling and self.sampling.copies > 1)

    @property
    def most_rounds(self) -> int:
        """Of sampling in one step. Each round after the first is to replace groups that tied."""
        return 1

    def response_details(self, index: int, is_desirable: bool) -> Metrics:
        """What is recorded of a row's response before anything is computed."""
        return {}

    def sample_details(self) -> Metrics:
        return {}

    def metrics(self, groups: list[Group]) -> Metrics:
        """Those that follow from a step's or an evaluation's finished groups."""
        return {}

    @classmethod
    def default_learning_rate(cls, has_lora: bool) -> float:
        """An adapter starts at nothing and moves the model less, so it takes a higher rate."""
        with_lora, with_full_weights = cls.learning_rates
        return float(cls.train_defaults.get("learning_rate", with_lora if has_lora else with_full_weights))

    @classmethod
    def shares_checkpoints_with(cls, other: type["Method"]) -> bool:
        return cls is other or (cls.needs.model and other.needs.model)


class WeightedMethod(Method):
    loss_scale: LossScale = fields.loss_scale("response")

    @property
    def loss_base(self) -> str:
        """Modifiers alone keep the method's own."""
        first = self.loss_scale.partition("+")[0]
        return first if first in LOSS_BASES else str(type(self).model_fields["loss_scale"].default)

    @property
    def loss_modifiers(self) -> list[str]:
        return [part for part in self.loss_scale.split("+") if part in LOSS_MODIFIERS]


class SamplingMethod(WeightedMethod):
    """The filters narrow what is drawn. Log-probabilities, and so ratios, are of the whole tempered distribution."""

    temperature: float
    max_completion_length: int
    top_k: int = setting(0, "Top k", "Top-k", "Draw from only the likeliest tokens. 0 is all of them.", ge=0)
    top_p: float = setting(
        1.0, "Top p", "Top-p", "Draw from the fewest tokens whose probabilities reach this.", gt=0, le=1
    )
    min_p: float = setting(
        0.0, "Min p", "Min-p", "Leave out tokens less likely than this share of the likeliest.", ge=0, le=1
    )
    stop: fields.StopTexts = setting(None, "Stop at", "停止文本", "Texts that end a completion, which keeps them.")

    @property
    def sampling(self) -> Sampling:
        filters = self.top_k, self.top_p, self.min_p, tuple(self.stop or ())
        return Sampling(self.temperature, self.max_completion_length, 1, *filters)


class RewardedMethod(SamplingMethod):
    """It samples completions, and learns from their rewards."""

    needs = Needs(rewards=True)
    learning_rates = (3e-4, 1e-5)
    best_metric = ("reward", 1)

    loss_scale: LossScale = fields.loss_scale("last_round", is_sampled=True)
    num_generations: int
    reward_model: str | None = setting(
        None,
        "Reward model",
        "奖励模型",
        "A hub id or folder with a scalar `score` head, or an export of the `reward` method.",
        min_length=1,
    )
    reward_model_type: str | None = fields.model_type("Reward model type", "奖励模型类型")
    reward_model_weight: float = setting(1.0, "Reward model weight", "奖励模型权重", "Multiplies the model's score.")

    @property
    def sampling(self) -> Sampling:
        return replace(super().sampling, copies=self.num_generations)

    @property
    def reward_model_weights(self) -> dict[str, float]:
        return {REWARD_MODEL: self.reward_model_weight} if self.reward_model else {}

    def metrics(self, groups: list[Group]) -> Metrics:
        return rollout_metrics(groups) | spread_metrics(groups)

    @field_validator("loss_scale")
    @classmethod
    def _check_only_samples_train(cls, written: str) -> str:
        if written.partition("+")[0] == "all":
            raise ValueError("only sampled tokens have a reward, so `all` has no meaning here. Use last_round")
        return written
