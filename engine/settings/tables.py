"""The tables of a session's TOML."""

import math
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from engine.core.declaration import Change, Table, setting
from engine.core.errors import Message
from engine.methods.base import REWARD_MODEL, Method, Sampling
from engine.methods.catalogue import METHODS, AnyMethod
from engine.methods.fields import model_type
from engine.methods.success import Success
from engine.settings import fields
from engine.settings.data import DataSettings
from engine.settings.environment import MADE_UP_TASKS, EnvironmentSettings, is_own_reward, with_what_it_implies
from engine.settings.fields import Name
from engine.settings.library import with_task_reward
from engine.settings.partition import Partition
from engine.settings.rewards import RewardSettings

FORMAT = 1
ADDITION_TASK = "addition"
SAMPLING_KEYS = ("temperature", "top_k", "top_p", "min_p")
PER_PROMPT = "per-prompt"
MODEL_TABLES = ("model", "lora", "data", "curriculum")

Diagnosis = Literal[
    "all",
    "gap",
    "stuck",
    "ties",
    "cut",
    "entropy",
    "kl",
    "constant",
    "length",
    "judge_length",
    "held_out",
    "collapse",
    "forgetting",
    "stalled",
    "uncalled",
    "unparsed",
    "tool",
    "turn_limit",
]


FastPath = Literal[
    "prompt_sharing",
    "common_prefix",
    "shared_cache",
    "refilling",
    "packing",
    "fused_projections",
    "lean_gradients",
    "cpu_math",
]
Tracker = Literal["tensorboard", "wandb", "trackio"]


def _unless_all_linear(written: Any) -> Any:
    return None if written in ("all-linear", ["all-linear"]) else fields.as_list(written)


def _unless_none(written: Any) -> Any:
    return None if written in ("none", ["none"], []) else fields.as_list(written)


class ModelSettings(Table):
    change: ClassVar[Change] = Change.NEW_RUN

    name: str = setting(..., "Model", "模型", "A hub id, or a folder that mlx-lm or mlx-vlm loads.", min_length=1)
    revision: Name | None = fields.revision()
    type: str | None = model_type("Model type", "模型类型")
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = setting(
        "auto", "Precision", "精度", "`auto` is the checkpoint's own on a GPU and float32 on a CPU."
    )
    quantize: Literal[2, 3, 4, 5, 6, 8] | None = setting(
        None, "Quantise", "量化位数", "Bits to pack the language model's weights into as they load, for LoRA."
    )
    adapter: str | None = setting(
        None,
        "Adapter",
        "适配器",
        "A session, or an adapter folder of mlx-lm or PEFT, to start from. It is the KL reference too.",
    )
    trust_remote_code: bool = setting(
        False, "Trust model code", "信任模型代码", "Allow Python that comes with the model to run."
    )

    @property
    def hub_key(self) -> str:
        return f"{self.name}@{self.revision or 'main'}"


class LoraSettings(Table):
    change: ClassVar[Change] = Change.NEW_RUN

    rank: int = setting(16, "Rank", "秩", "The adapter's rank. 0 trains all weights, with no adapter.", (4, 64), ge=0)
    alpha: float = setting(16.0, "Alpha", "缩放系数", "The adapter's scale is `alpha / rank`.", gt=0)
    target_modules: Annotated[list[str] | None, BeforeValidator(_unless_all_linear)] = setting(
        None,
        "Target modules",
        "目标模块",
        "The layers to adapt, as in `q_proj`, `v_proj`. Unset, every linear layer of the blocks.",
        min_length=1,
    )
    layers: int | None = setting(
        None, "Layers", "层数", "Adapt only the language model's last blocks. Unset, all of them.", ge=1
    )
    dropout: float = setting(
        0.0, "Dropout", "丢弃率", "The share of the adapter's inputs that a gradient's pass drops.", ge=0, lt=1
    )
    language: bool = setting(True, "Language layers", "语言层", "Train the language layers.")
    vision: bool = setting(
        False, "Vision layers", "视觉层", "Train the vision tower and its projector. Text models have none."
    )

    @model_validator(mode="after")
    def _check_something_trains(self) -> Self:
        if not (self.language or self.vision):
            raise ValueError("`language` and `vision` are both false, so nothing would train. Set one to true")
        if not self.rank and (self.target_modules or self.layers or self.dropout):
            raise ValueError("`target_modules`, `layers` and `dropout` shape an adapter, and at `rank` 0 there is none")
        return self


class TrainSettings(Table):
    learning_rate: float = setting(
        Method.learning_rates[0],
        "Learning rate",
        "学习率",
        "The optimiser's peak rate. Unset, it follows the method and `lora.rank`.",
        (1e-5, 1e-3),
        ge=0,
    )
    steps: int = setting(200, "Steps", "步数", "The step at which the run is finished.", (10, 2000), ge=1)
    epochs: float | None = setting(
        None,
        "Epochs",
        "训练轮数",
        "Passes over the rows, in place of `steps`. It becomes `steps` once they are counted.",
        gt=0,
        le=1e6,
    )
    batch_size: int = setting(4, "Batch size", "批大小", "Prompts or rows per step.", (1, 32), ge=1)
    lr_schedule: Literal["constant", "linear", "cosine"] = setting(
        "constant",
        "Schedule",
        "学习率调度",
        "After the warm-up, `linear` and `cosine` fall toward the minimum rate at `steps`.",
    )
    min_learning_rate: float = setting(0.0, "Minimum rate", "最小学习率", "Where `linear` and `cosine` end.", ge=0)
    warmup_steps: int = setting(0, "Warm-up", "预热步数", "Steps over which the rate rises from 0.", ge=0)
    warmup_ratio: float = setting(
        0.0, "Warm-up ratio", "预热比例", "The warm-up as a share of the steps, in place of a count.", ge=0, le=1
    )
    adam_beta1: float = setting(
        0.9, "Adam beta 1", "Adam beta1", "The decay of the gradient's running mean.", ge=0, lt=1
    )
    adam_beta2: float = setting(
        0.999, "Adam beta 2", "Adam beta2", "The decay of its square's running mean.", ge=0, lt=1
    )
    adam_epsilon: float = setting(
        1e-8, "Adam epsilon", "Adam epsilon", "Added to the denominator of each update.", gt=0
    )
    max_grad_norm: float = setting(1.0, "Gradient clip", "梯度裁剪", "The largest gradient norm. 0 is no limit.", ge=0)
    weight_decay: float = setting(0.0, "Weight decay", "权重衰减", "AdamW's decoupled decay.", ge=0)
    replay: float = setting(
        0.0,
        "Replay",
        "通用回放",
        "Against forgetting: tokens of the base model's general replies to add, as a share of a step's. Try 0.1.",
        ge=0,
        le=4,
    )
    micro_batch_tokens: int = setting(
        2560,
        "Micro-batch tokens",
        "微批词元数",
        "Tokens in one backward pass. Lower it to save memory.",
        ge=1,
    )
    memory_budget_mb: int | None = setting(
        None,
        "Memory budget",
        "内存预算",
        "Megabytes for one pass or decoding batch, beyond the weights. Unset, it follows from the device.",
        ge=1,
    )
    gradient_checkpointing: bool | None = setting(
        None,
        "Gradient checkpointing",
        "梯度检查点",
        "Run each block again in the backward pass, to save memory. Unset, only where a pass is too large.",
    )
    fast_paths: Annotated[list[FastPath] | None, BeforeValidator(fields.as_list)] = setting(
        None,
        "Fast paths",
        "加速路径",
        "Those to use: `cpu_math`, `prompt_sharing`, and with that `common_prefix`, `shared_cache`, "
        "`refilling`, `packing`, `fused_projections`, `lean_gradients`. "
        "Unset, those that suit the device. `[]` is the plain path.",
    )
    image_cache_mb: int = setting(
        1024, "Image cache", "图像缓存", "Megabytes of a frozen vision tower's features to keep for later steps.", ge=0
    )
    save_adapter: bool = setting(
        False, "Save adapter", "保存适配器", "When the run finishes, export it to the session's `adapter` folder."
    )
    checkpoint_every: int = setting(
        20,
        "Checkpoint every",
        "保存间隔",
        "Steps between checkpoints. At 0, pauses, edits and stops still save.",
        ge=0,
    )
    checkpoint_minutes: float = setting(
        10.0, "Checkpoint minutes", "保存间隔（分钟）", "Also save after this much training. 0 turns that off.", ge=0
    )
    keep_checkpoints: int | None = setting(
        None,
        "Checkpoints kept",
        "保留检查点数",
        "The most to keep. The latest, the best and step 0 go last. Unset, older ones are only thinned out.",
        ge=1,
    )
    on_disconnect: Literal["continue", "pause"] = setting(
        "continue", "On disconnect", "断开连接时", "What the run does when its terminal goes away."
    )
    eval_every: int = setting(
        50, "Evaluate every", "评估间隔", "Steps between evaluations. 0 turns them off.", (5, 200), ge=0
    )
    pause_every: int = setting(
        0, "Pause every", "暂停间隔", "Steps between pauses, in the app. At 0, and headless, there are none.", ge=0
    )
    pause_on: Annotated[list[Diagnosis], BeforeValidator(lambda written: _unless_none(written) or [])] = setting(
        ["stuck"],
        "Pause on",
        "诊断暂停",
        "Diagnoses that pause it: `all`, `gap`, `stuck`, `ties`, `cut`, `entropy`, `kl`, `constant`, `length`, "
        "`held_out`, `collapse`, `forgetting`, `judge_length`, `stalled`, `uncalled`, `unparsed`, `tool`, "
        "`turn_limit`.",
    )
    success: str | None = setting(
        None,
        "Success reward",
        "成功指标",
        "The reward behind pass@1: a completion passes if it scores 1 or more. Unset, the bandit's if that is named, "
        "or else the one that compares with the answer.",
    )
    eval_samples: int = setting(1, "Evaluation samples", "评估采样数", "Completions per held-out row.", ge=1)
    eval_temperature: float | None = setting(
        None,
        "Evaluation temperature",
        "评估温度",
        "0 is greedy. Unset, the one that the run began with. A method with none takes 0, or 1 for several samples.",
        ge=0,
    )
    eval_max_length: int | None = setting(
        None,
        "Evaluation length",
        "评估生成长度",
        "Tokens after which a held-out sample is cut. Unset, the method's limit, or twice the longest response.",
        ge=1,
        le=1 << 20,
    )
    general_check: bool = setting(
        False, "General check", "通用能力检查", "With each evaluation, see what the model has forgotten."
    )
    report_to: Annotated[list[Tracker] | None, BeforeValidator(_unless_none)] = setting(
        None,
        "Report to",
        "上报到",
        "Trackers that get the metrics and sample groups: `tensorboard`, `wandb`, `trackio`.",
    )
    report_groups_every: int = setting(
        10,
        "Report groups every",
        "上报样本间隔",
        "Steps between the sample groups that trackers get. At 0 they get none.",
        ge=0,
    )

    @model_validator(mode="after")
    def _check_schedule(self) -> Self:
        if self.warmup_steps and self.warmup_ratio:
            raise ValueError("set `warmup_steps` or `warmup_ratio`, not both")
        if self.epochs and "steps" in self.model_fields_set:
            raise ValueError("set `steps` or `epochs`, not both")
        return self

    def steps_for(self, rows: int) -> int:
        """A last batch that is not full counts as a step, as in TRL."""
        return math.ceil(round(self.epochs * math.ceil(rows / self.batch_size), 9)) if self.epochs else self.steps

    def evaluates_after(self, step: int) -> bool:
        return self.eval_every > 0 and (step % self.eval_every == 0 or step == self.steps)

    def evaluations_from(self, step: int) -> int:
        """How many follow that step and the later ones."""
        if not self.eval_every or step > self.steps:
            return 0
        return math.ceil(self.steps / self.eval_every) - (step - 1) // self.eval_every


class CurriculumSettings(Table):
    mode: Literal["learnability", "per-prompt", "uniform", "target-only"] = setting(
        "learnability",
        "Curriculum",
        "课程模式",
        "`per-prompt` learns which prompts do not tie. The others are ways to draw each group's bucket.",
    )
    target: Name | None = setting(None, "Target bucket", "目标分桶", "The bucket of `target-only`. Unset, the last.")
    success: str | None = setting(
        None,
        "Bandit's reward",
        "课程成功指标",
        "The reward that the bandit follows. Unset, `train.success`, or the first.",
    )
    success_range: list[float] = setting(
        [0.0, 1.0],
        "Success range",
        "成功区间",
        "The scores that count as 0 and as 1.",
        min_length=2,
        max_length=2,
    )
    initial_score: float = setting(0.5, "Initial score", "初始分数", "A bucket's score before its first group.")
    decay: float = setting(
        0.8, "Score decay", "分数衰减", "The share of its score a bucket keeps per group.", ge=0, le=1
    )
    temperature: float = setting(0.1, "Bandit temperature", "课程温度", "Of the softmax over scores.", gt=0)
    exploration: float = setting(0.1, "Exploration", "探索比例", "The share of draws spread evenly.", ge=0, le=1)

    @model_validator(mode="after")
    def _check_range(self) -> Self:
        if self.success_range[0] == self.success_range[1]:
            raise ValueError("the two ends of `success_range` must differ")
        return self


class Settings(Table):
    change: ClassVar[Change] = Change.FORK

    format: Literal[1] = setting(FORMAT, "Format", "格式版本", "The version of the session format.")
    seed: int = setting(0, "Seed", "随机种子", "Every random draw derives from it.", ge=0)
    model: ModelSettings
    lora: LoraSettings = LoraSettings()
    data: DataSettings
    method: AnyMethod
    train: TrainSettings = TrainSettings()
    curriculum: CurriculumSettings | None = None
    environment: EnvironmentSettings | None = None
    rewards: list[RewardSettings] = Field(default=[])
    # The commit that each `hub_key` gave when the run began. A session fills this in from its journal.
    commits: dict[str, str] | None = None
    # Where a judge's verdicts are kept. A session fills this in too.
    session_folder: str | None = None
    partition: Partition | None = None
    # The `SAMPLING_KEYS` that the run began with. Evaluations keep to them, so that they compare.
    first_sampling: dict[str, Any] | None = None
    sweep: dict[str, Any] | None = setting(
        None,
        "Sweep",
        "参数扫描",
        "A run for each combination of these values: `{ seed = [0, 1], train.learning_rate = [1e-5, 1e-4] }`.",
        change=Change.NEW_RUN,
    )

    @model_validator(mode="before")
    @classmethod
    def _fit_the_method(cls, written: Any) -> Any:
        """A method with no model gets blank tables for it, which are never written out."""
        method = method_of(written)
        if method and written.get("environment") and not (method.needs.model and method.needs.rewards):
            raise ValueError(f"environment: {written['method']['name']} plays no episodes. Use a group method or ppo")
        if method is None or method.needs.model:
            written = with_what_it_implies(written) if method else written
            return with_task_reward(written) if method and method.takes_rewards else written
        train = written.get("train", {})
        unused = [table for table in MODEL_TABLES if written.get(table)]
        if isinstance(train, dict):
            unread = TrainSettings.model_fields.keys() - set(method.train_keys or TrainSettings.model_fields)
            unused, train = unused + [f"train.{key}" for key in train if key in unread], method.train_defaults | train
        if unused:
            raise ValueError(f"{unused[0]}: {written['method']['name']} has no use for this. Remove it")
        blanks = {"model": ModelSettings.model_construct(name=""), "data": DataSettings.model_construct(source="")}
        return {key: value for key, value in written.items() if key not in MODEL_TABLES} | blanks | {"train": train}

    @field_validator("sweep")
    @classmethod
    def _check_sweep(cls, written: dict[str, Any] | None) -> dict[str, Any] | None:
        varied = dotted(written or {})
        for key, values in varied.items():
            if key.partition(".")[0] in ("sweep", "format"):
                raise ValueError(f"{key} cannot be varied")
            if not isinstance(values, list) or not values:
                raise ValueError(f"{key} needs a list of the values to try, not {values!r}")
            if len(set(map(repr, values))) < len(values):
                raise ValueError(f"{key} has a value twice")
        return varied or None

    @model_validator(mode="after")
    def _settle_learning_rate(self) -> Self:
        """A rate that was not given stays out of `model_fields_set`, so that it follows a change of method or rank."""
        train = self.train
        if "learning_rate" not in train.model_fields_set:
            values = vars(train) | {"learning_rate": self.method.default_learning_rate(self.lora.rank > 0)}
            train = vars(self)["train"] = TrainSettings.model_construct(train.model_fields_set, **values)
        if train.min_learning_rate > train.learning_rate and train.lr_schedule != "constant":
            raise ValueError("train: `min_learning_rate` is above `learning_rate`. Lower it")
        return self

    @model_validator(mode="after")
    def _check_quantising(self) -> Self:
        if self.model.quantize and not self.lora.rank:
            raise ValueError("model.quantize: packed weights have no gradient. Unset it, or give lora.rank a value")
        return self

    @model_validator(mode="after")
    def _check_it_can_forget(self) -> Self:
        for key in ("replay", "general_check"):
            if getattr(self.train, key) and not self.method.writes:
                raise ValueError(f"train.{key}: what {self.method.name} trains does not answer prompts. Remove it")
        return self

    @model_validator(mode="after")
    def _check_episodes(self) -> Self:
        if self.data.source == MADE_UP_TASKS and not (self.environment and self.environment.name):
            raise ValueError("data.source: with no environment.name, nothing makes up the tasks. Give a data set")
        if self.environment and not self.data.chat_template:
            raise ValueError("data.chat_template: an episode's turns need the template. Remove this setting")
        return self

    @model_validator(mode="after")
    def _check_rewards(self) -> Self:
        names = self.reward_names
        if self.curriculum and self.curriculum.mode == PER_PROMPT and not self.method.compares_completions:
            raise ValueError(
                f"curriculum.mode: per-prompt needs several scored completions of a prompt, which {self.method.name} "
                "does not have here. Choose another mode, or remove [curriculum]"
            )
        if not self.method.needs.rewards:
            if self.curriculum and self.curriculum.mode == "learnability":
                raise ValueError(
                    f"curriculum.mode: {self.method.name} has no rewards to measure learnability by. "
                    "Use uniform or target-only"
                )
            if not names:
                return self
        if not self.method.takes_rewards:
            raise ValueError(f"rewards: what {self.method.name} trains writes no replies to score. Remove them")
        built_in = [each.name for each in self.rewards if not each.file]
        if built_in and self.method.reward_input == "transitions":
            raise ValueError(
                f"rewards.{built_in[0]}: the built-ins score text. Set `file` to a Python file with a function of "
                "(observation, action, reward)"
            )
        if not names and self.method.needs.model:
            advice = (
                'rewards: {method} needs one. Add [[rewards]] with name = "exact_match", or set method.reward_model'
            )
            raise ValueError(Message(advice, method=self.method.name))
        if repeated := next((name for name in names if names.count(name) > 1), None):
            raise ValueError(f"rewards: two are named '{repeated}'. Rename one, and name what it calls in `function`")
        for table, name in (("train", self.train.success), ("curriculum", self.curriculum and self.curriculum.success)):
            if name not in (None, *names):
                raise ValueError(f"{table}.success: must be one of the rewards ({', '.join(names)})")
        return self

    @property
    def code_files(self) -> dict[str, tuple[str, list[str]]]:
        """By the key that names it, each file of rewards or of an environment, with its `include` patterns."""
        tables: dict[str, RewardSettings | EnvironmentSettings | None] = {"environment": self.environment}
        tables |= {f"rewards.{reward.name}": reward for reward in self.rewards}
        return {f"{key}.file": (each.file, each.include or []) for key, each in tables.items() if each and each.file}

    @property
    def environment_reward(self) -> RewardSettings | None:
        """The entry for the environment's `get_reward`."""
        return next((reward for reward in self.rewards if is_own_reward(reward.function)), None)

    @property
    def reward_model(self) -> str | None:
        return self.method.other_models.get(REWARD_MODEL)

    @property
    def judges(self) -> list[RewardSettings]:
        return [reward for reward in self.rewards if reward.is_judge]

    def judge_model(self, reward: RewardSettings) -> ModelSettings:
        """Of a judge that runs in MLX."""
        model = self.model
        return ModelSettings(name=reward.model or "", dtype=model.dtype, trust_remote_code=model.trust_remote_code)

    @property
    def reward_weights(self) -> list[tuple[str, float]]:
        """Of everything that scores a completion."""
        weights = [(reward.name, reward.weight) for reward in self.rewards]
        return [*weights, *self.method.reward_model_weights.items()]

    @property
    def reward_names(self) -> list[str]:
        return [name for name, _ in self.reward_weights]

    @property
    def full_marks(self) -> float:
        """The total at which every reward that adds to it gives 1."""
        return sum(weight for _, weight in self.reward_weights if weight > 0)

    @property
    def scores_held_out(self) -> bool:
        """Whether an evaluation samples completions and scores them, be it trained on rewards or not."""
        return self.method.needs.model and bool(self.reward_names)

    @property
    def named_success(self) -> str | None:
        """The reward that was chosen to measure success, if one was. To train on tasks alone is to choose theirs."""
        chosen = self.train.success or (self.curriculum.success if self.curriculum else None)
        own = next((reward.name for reward in self.rewards if reward.is_task), None)
        return chosen or (own if own and all(part.task for part in self.data.parts().values()) else None)

    @property
    def evaluation_sampling(self) -> Sampling | None:
        if (sampling := self.method.sampling) is None:
            return None
        sampling = replace(sampling, **self.first_sampling or {})
        temperature = self.train.eval_temperature
        return sampling if temperature is None else replace(sampling, temperature=temperature)

    @property
    def evaluation_temperature(self) -> float:
        """A method that samples nothing itself is greedy, unless it is asked for several samples."""
        if sampling := self.evaluation_sampling:
            return sampling.temperature
        return (
            float(self.train.eval_samples > 1) if self.train.eval_temperature is None else self.train.eval_temperature
        )

    @property
    def bandit_success(self) -> Success:
        curriculum = self.curriculum or CurriculumSettings()
        return Success(curriculum.success or self.named_success or self.reward_names[0], *curriculum.success_range)

    @property
    def model_revision(self) -> str | None:
        return (self.commits or {}).get(self.model.hub_key, self.model.revision)

    @property
    def pinned_data(self) -> DataSettings:
        commits, data = self.commits or {}, self.data
        pins = [{"revision": commits.get(part.hub_key, part.revision)} for part in data.parts().values()]
        if isinstance(data.source, str):
            return data.model_copy(update=pins[0])
        sources = [each.model_copy(update=pin) for each, pin in zip(data.source, pins, strict=True)]
        return data.model_copy(update={"source": sources})

    @property
    def subject(self) -> str:
        """What is trained, or trained in."""
        return self.method.subject or self.model.name

    def to_document(self) -> dict[str, Any]:
        """As TOML holds it: a setting that is unset, or that the method has no use for, is left out."""
        document = self.model_dump(exclude_none=True, exclude=None if self.method.needs.model else set(MODEL_TABLES))
        read = self.method.train_keys
        if self.train.epochs:
            del document["train"]["steps"]
        return document | {"train": {key: each for key, each in document["train"].items() if not read or key in read}}


def method_of(document: Any) -> type[Method] | None:
    table = document.get("method") if isinstance(document, dict) else None
    return METHODS.get(str(table.get("name"))) if isinstance(table, dict) else None


def dotted(table: dict[str, Any]) -> dict[str, Any]:
    """TOML reads `train.steps = …` as a table in a table, and `"train.steps" = …` as one key. Both mean the same."""
    flat: dict[str, Any] = {}
    for name, value in table.items():
        flat |= (
            {f"{name}.{key}": each for key, each in dotted(value).items()} if isinstance(value, dict) else {name: value}
        )
    return flat
