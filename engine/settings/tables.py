"""The tables of a session's TOML."""

import datetime
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from engine.core.declaration import Change, Table, setting
from engine.core.text_files import check_encoding
from engine.methods.base import REWARD_MODEL, Method
from engine.methods.catalogue import METHODS, AnyMethod
from engine.methods.fields import model_type
from engine.methods.success import Success
from engine.settings.rewards import RewardSettings

FORMAT = 1
ADDITION_TASK = "addition"
MODEL_TABLES = ("model", "lora", "data", "curriculum")

# Buckets and columns may be named by a number, which TOML and `--set` read as one.
Name = Annotated[str, BeforeValidator(lambda value: str(value) if type(value) in (int, float) else value)]
Diagnosis = Literal["all", "ties", "cut", "entropy", "kl", "constant", "length", "held_out", "collapse", "stalled"]


def _as_list(written: Any) -> Any:
    """`--set train.pause_on=ties,kl` saves quoting a list for the shell."""
    return [name.strip() for name in written.strip("[]").split(",")] if isinstance(written, str) else written


def _revision() -> Any:
    help = "A branch, tag or commit on the hub. Unset, `main`. A session keeps the commit that this first gave."
    return setting(None, "Revision", "版本", help, min_length=1)


def _check_date(written: str) -> str:
    try:
        return datetime.date.fromisoformat(written).isoformat()
    except ValueError:
        raise ValueError(f"write a date as year-month-day, such as 2026-01-31, not {written!r}") from None


# TOML reads a date without quotes as one.
Date = Annotated[
    str,
    BeforeValidator(lambda value: value.isoformat() if type(value) is datetime.date else value),
    AfterValidator(_check_date),
]


class ModelSettings(Table):
    change: ClassVar[Change] = Change.NEW_RUN

    name: str = setting(..., "Model", "模型", "A hub id, or a folder that mlx-lm or mlx-vlm loads.", min_length=1)
    revision: Name | None = _revision()
    type: str | None = model_type("Model type", "模型类型")
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = setting(
        "auto", "Precision", "精度", "`auto` is the checkpoint's own on a GPU and float32 on a CPU."
    )
    adapter: str | None = setting(
        None, "Adapter", "适配器", "An adapter folder to start from. It is the KL reference too."
    )
    trust_remote_code: bool = setting(
        False, "Trust model code", "信任模型代码", "Allow Python that comes with the model to run."
    )

    @property
    def hub_key(self) -> str:
        return f"{self.name}@{self.revision or 'main'}"


class LoraSettings(Table):
    change: ClassVar[Change] = Change.NEW_RUN

    rank: int = setting(16, "Rank", "秩", "On every linear layer of the blocks. 0 trains all weights.", ge=0)
    alpha: float = setting(16.0, "Alpha", "缩放系数", "The adapter's scale is `alpha / rank`.", gt=0)
    language: bool = setting(True, "Language layers", "语言层", "Train the language layers.")
    vision: bool = setting(
        False, "Vision layers", "视觉层", "Train the vision tower and its projector. Text models have none."
    )

    @model_validator(mode="after")
    def _check_something_trains(self) -> Self:
        if not (self.language or self.vision):
            raise ValueError("`language` and `vision` are both false, so nothing would train. Set one to true")
        return self


class Columns(Table):
    change: ClassVar[Change] = Change.FORK

    prompt: Name | None = setting(None, "Prompt column", "提示列", "Holds the prompt, as text or messages.")
    image: Name | None = setting(None, "Image column", "图像列", "Holds an image or its path, or a list of them.")
    answer: Name | None = setting(None, "Answer column", "答案列", "Holds what rewards compare with.")
    completion: Name | None = setting(
        None, "Response column", "回复列", "Holds the response to learn, if not the answer."
    )
    chosen: Name | None = setting(None, "Chosen column", "优选列", "Holds a pair's better response.")
    rejected: Name | None = setting(None, "Rejected column", "劣选列", "Holds a pair's worse response.")
    label: Name | None = setting(None, "Label column", "标签列", "Holds whether the response is desirable.")
    text: Name | None = setting(None, "Text column", "文本列", "Holds plain text, all of which `sft` trains on.")
    system: Name | None = setting(None, "System column", "系统提示列", "Holds the row's system prompt.")
    history: Name | None = setting(None, "History column", "历史列", "Holds the rounds before a text prompt.")
    context: Name | None = setting(None, "Context column", "上下文列", "Holds a passage that joins a text prompt.")
    tools: Name | None = setting(None, "Tools column", "工具列", "Holds the definitions of the row's tools.")
    bucket: Name | None = setting(None, "Bucket column", "分桶列", "Its values are the curriculum's buckets.")


class DataSettings(Table):
    change: ClassVar[Change] = Change.FORK

    source: str = setting(
        ...,
        "Source",
        "数据来源",
        "A file, a data set or image folder, a hub id, or the task `addition` or `formulas`.",
        min_length=1,
    )
    revision: Name | None = _revision()
    subset: str | None = setting(None, "Subset", "子集", "The configuration of a hub data set that has several.")
    split: str = setting("train", "Split", "训练划分", "The rows to use. It may be a slice: `train[:200]`.")
    limit: int | None = setting(None, "Row limit", "行数上限", "Use only the split's first rows.", ge=1)
    holdout: int | None = setting(
        None, "Held-out rows", "留出行数", "Rows kept for evaluation. Unset, a tenth, up to 64.", ge=0
    )
    eval_split: str | None = setting(
        None, "Evaluation split", "评估划分", "A split or slice to evaluate on, in place of `holdout`."
    )
    use_validation_file: bool = setting(
        True, "Validation file", "验证文件", "Evaluate on a folder's `valid` file, unless other rows are chosen."
    )
    encoding: Annotated[str, AfterValidator(check_encoding)] = setting(
        "auto",
        "Encoding",
        "文件编码",
        "Of JSON and CSV: `auto`, `western` (Unicode or Windows-1252), or a name: `gbk`.",
    )
    extra_columns: bool = setting(
        True, "Extra columns", "附加列", "Recognise `history`, `context`, `system_prompt` and their like by name."
    )
    system: str | None = setting(None, "System prompt", "系统提示", "Used for rows that have none.")
    instruction: str | None = setting(
        None, "Instruction", "指令", "The prompt of rows that have none. It goes before the others' prompt."
    )
    chat_template: bool = setting(
        True, "Chat template", "对话模板", "Send text prompts as a user turn, if the model has a template."
    )
    template_options: dict[str, Any] | None = setting(
        None, "Template options", "模板参数", "Passed to the chat template: `{ enable_thinking = false }`."
    )
    thinking: Literal["template", "mlx-lm"] = setting(
        "template",
        "Thinking default",
        "思考默认值",
        "Who decides unless `template_options` does. `mlx-lm` turns thinking on for every text model that can.",
    )
    date: Date | None = setting(
        None, "Template date", "模板日期", "The day that a chat template prints. Unset, the day that the session began."
    )
    max_prompt_length: int = setting(
        2048, "Prompt limit", "最大提示长度", "Rows with more prompt tokens are skipped and counted.", ge=1
    )
    max_length: int = setting(
        4096, "Row limit in tokens", "最大序列长度", "Longer rows with responses are skipped and counted.", ge=2
    )
    max_characters: int = setting(
        3_000_000, "Character limit", "最大字符数", "A row with more text for the model than this is refused.", ge=1
    )
    images: bool = setting(
        True, "Images", "使用图像", "Show the rows' images to the model. Off, it gets their text alone."
    )
    image_splitting: bool = setting(
        True, "Split images", "图像切分", "Let a model that cuts images into tiles do so. Off is several times faster."
    )
    max_pixels: int | None = setting(
        None, "Image limit", "最大像素数", "Larger images are shrunk to this width × height.", ge=1024
    )
    columns: Columns = Columns()

    @property
    def hub_key(self) -> str:
        return f"datasets/{self.source}@{self.revision or 'main'}"

    @model_validator(mode="after")
    def _check_one_evaluation_source(self) -> Self:
        if self.holdout and self.eval_split:
            raise ValueError("set `holdout` or `eval_split`, not both")
        return self


class TrainSettings(Table):
    learning_rate: float = setting(1e-5, "Learning rate", "学习率", "The optimiser's peak rate.", ge=0)
    steps: int = setting(200, "Steps", "步数", "The step at which the run is finished.", ge=1)
    batch_size: int = setting(4, "Batch size", "批大小", "Prompts or rows per step.", ge=1)
    lr_schedule: Literal["constant", "linear", "cosine"] = setting(
        "constant",
        "Schedule",
        "学习率调度",
        "After the warm-up, `linear` and `cosine` fall toward 0 at `steps`.",
    )
    warmup_steps: int = setting(0, "Warm-up", "预热步数", "Steps over which the rate rises from 0.", ge=0)
    max_grad_norm: float = setting(1.0, "Gradient clip", "梯度裁剪", "The largest gradient norm. 0 is no limit.", ge=0)
    weight_decay: float = setting(0.0, "Weight decay", "权重衰减", "AdamW's decoupled decay.", ge=0)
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
    eval_every: int = setting(50, "Evaluate every", "评估间隔", "Steps between evaluations. 0 turns them off.", ge=0)
    pause_every: int = setting(
        0, "Pause every", "暂停间隔", "Steps between pauses, in the app. At 0, and headless, there are none.", ge=0
    )
    pause_on: Annotated[list[Diagnosis] | None, BeforeValidator(_as_list)] = setting(
        None,
        "Pause on",
        "诊断暂停",
        "Diagnoses that pause it: `all`, `ties`, `cut`, `entropy`, `kl`, `constant`, `length`, `held_out`, `collapse`, "
        "`stalled`.",
    )
    success: str | None = setting(
        None,
        "Success reward",
        "成功指标",
        "The reward behind pass@1: a completion passes if it scores 1 or more. Unset, the bandit's, or the first.",
    )
    eval_samples: int = setting(1, "Evaluation samples", "评估采样数", "Completions per held-out row.", ge=1)
    eval_temperature: float | None = setting(
        None,
        "Evaluation temperature",
        "评估温度",
        "0 is greedy. Unset, it is that of training.",
        ge=0,
    )

    def evaluates_after(self, step: int) -> bool:
        return self.eval_every > 0 and (step % self.eval_every == 0 or step == self.steps)


class CurriculumSettings(Table):
    mode: Literal["learnability", "uniform", "target-only"] = setting(
        "learnability", "Bandit mode", "课程模式", "How each group's bucket is drawn."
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
    rewards: list[RewardSettings] = Field(default=[])
    # The commit that each `hub_key` gave when the run began. A session fills this in from its journal.
    commits: dict[str, str] | None = None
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
        if method is None or method.needs.model:
            return written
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
    def _check_rewards(self) -> Self:
        names = self.reward_names
        if not self.method.needs.rewards:
            if self.curriculum and self.curriculum.mode == "learnability":
                raise ValueError(
                    f"curriculum.mode: {self.method.name} has no rewards to measure learnability by. "
                    "Use uniform or target-only"
                )
            return self
        built_in = [each.name for each in self.rewards if not each.file]
        if built_in and self.method.reward_input == "transitions":
            raise ValueError(
                f"rewards.{built_in[0]}: the built-ins score text. Set `file` to a Python file with a function of "
                "(observation, action, reward)"
            )
        if not names and self.method.needs.model:
            raise ValueError(
                f'rewards: {self.method.name} needs one. Add [[rewards]] with name = "exact_match", '
                "or set method.reward_model"
            )
        if repeated := next((name for name in names if names.count(name) > 1), None):
            raise ValueError(f"rewards: two are named '{repeated}'. Rename one, and name what it calls in `function`")
        for table, name in (("train", self.train.success), ("curriculum", self.curriculum and self.curriculum.success)):
            if name not in (None, *names):
                raise ValueError(f"{table}.success: must be one of the rewards ({', '.join(names)})")
        return self

    @property
    def reward_model(self) -> str | None:
        return self.method.other_models.get(REWARD_MODEL)

    @property
    def reward_weights(self) -> list[tuple[str, float]]:
        """Of everything that scores a completion. None does under a method that samples no rewards."""
        weights = [(reward.name, reward.weight) for reward in self.rewards if self.method.needs.rewards]
        return [*weights, *self.method.reward_model_weights.items()]

    @property
    def reward_names(self) -> list[str]:
        return [name for name, _ in self.reward_weights]

    @property
    def named_success(self) -> str | None:
        """The reward that was chosen to measure success, if one was."""
        return self.train.success or (self.curriculum.success if self.curriculum else None)

    @property
    def success(self) -> Success:
        """What pass@1 counts. Only a method that scores its samples has one."""
        name, bandits = self.named_success or self.reward_names[0], self.bandit_success
        return bandits if name == bandits.reward else Success(name)

    @property
    def bandit_success(self) -> Success:
        curriculum = self.curriculum or CurriculumSettings()
        return Success(curriculum.success or self.train.success or self.reward_names[0], *curriculum.success_range)

    @property
    def model_revision(self) -> str | None:
        return (self.commits or {}).get(self.model.hub_key, self.model.revision)

    @property
    def pinned_data(self) -> DataSettings:
        commit = (self.commits or {}).get(self.data.hub_key)
        return self.data.model_copy(update={"revision": commit}) if commit else self.data

    @property
    def subject(self) -> str:
        """What is trained, or trained in."""
        return self.method.subject or self.model.name

    def to_document(self) -> dict[str, Any]:
        """As TOML holds it: a setting that is unset, or that the method has no use for, is left out."""
        document = self.model_dump(exclude_none=True, exclude=None if self.method.needs.model else set(MODEL_TABLES))
        read = self.method.train_keys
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
