"""The `[data]` table."""

import datetime
import json
import re
from pathlib import PurePath
from typing import Annotated, Any, ClassVar, Self

from pydantic import AfterValidator, BeforeValidator, Discriminator, Field, Tag, model_validator

from engine.core.declaration import Change, Table, setting
from engine.core.text_files import check_encoding
from engine.library.catalogue import offers, why_not_offered
from engine.settings import fields
from engine.settings.fields import Name
from engine.settings.library import PREFIX, TASK_KEYS, names_a_task, task_name

_MOST_SOURCES, _MOST_PROBLEMS, _MOST_SHOTS = 200, 100_000, 100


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


def _check_function(written: str) -> str:
    file, _, name = written.rpartition(":")
    if not (file and name.isidentifier()):
        raise ValueError(f"write a file and a function, as in recipe.py:prepare, not {written!r}")
    return written


def _as_levels(written: Any) -> Any:
    """`--set data.levels=0,1` saves quoting a list for the shell."""
    if isinstance(written, str):
        return [int(each) if each.isdecimal() else each for each in fields.as_list(written)]
    return [written] if type(written) is int else written


# A task's options go to a worker as JSON, so a date or a time is passed on as its text.
Options = Annotated[dict[str, Any], AfterValidator(lambda written: json.loads(json.dumps(written, default=str)))]
Levels = Annotated[
    list[int],
    Field(min_length=1),
    BeforeValidator(_as_levels),
]


class Source(Table):
    """One of several. What it leaves unset is as `[data]` has it."""

    source: str = Field(min_length=1)
    weight: float = Field(1.0, gt=0)
    name: Name | None = Field(None, min_length=1)
    revision: Name | None = None
    subset: str | None = None
    split: str | None = None
    limit: int | None = Field(None, ge=1)
    options: Options | None = None
    levels: Levels | None = None
    problems: int | None = Field(None, ge=1, le=_MOST_PROBLEMS)
    shots: int | None = Field(None, ge=0, le=_MOST_SHOTS)

    @model_validator(mode="before")
    @classmethod
    def _from_its_name_alone(cls, written: Any) -> Any:
        return {"source": written} if isinstance(written, str) else written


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
    ignore: Annotated[list[Name] | None, BeforeValidator(fields.as_list)] = setting(
        None, "Ignored columns", "忽略的列", "Columns to keep from the model, such as `hint`. Rewards still get them."
    )

    @property
    def named(self) -> dict[str, str]:
        """The column of each role that has been given one."""
        return self.model_dump(exclude_none=True, exclude={"ignore"})

    @model_validator(mode="after")
    def _check_ignored(self) -> Self:
        for role, column in self.named.items():
            if column in (self.ignore or ()):
                raise ValueError(f"'{column}' is the `{role}` column, and is in `ignore` too. Remove one of the two")
        return self


class DataSettings(Table):
    change: ClassVar[Change] = Change.FORK

    source: (
        Annotated[str, Field(min_length=1), Tag("one")]
        | Annotated[list[Source], Field(min_length=1, max_length=_MOST_SOURCES), Tag("several")]
    ) = setting(
        ...,
        "Source",
        "数据来源",
        "A file, a data set or image folder, a hub id, `reasoning-gym:TASK`, `addition` or `formulas`; or a list.",
        discriminator=Discriminator(lambda written: "several" if isinstance(written, list) else "one"),
    )
    revision: Name | None = fields.revision()
    subset: str | None = setting(None, "Subset", "子集", "The configuration of a hub data set that has several.")
    split: str = setting("train", "Split", "训练划分", "The rows to use. It may be a slice: `train[:200]`.")
    limit: int | None = setting(None, "Row limit", "行数上限", "Use only the split's first rows.", ge=1)
    options: Options | None = setting(
        None, "Task's options", "任务选项", "A library task's own settings, fixed at every level: `{ max_terms = 3 }`."
    )
    levels: Levels | None = setting(
        None, "Task's levels", "任务难度级别", "The levels of a library task to use, from 0: `[0, 1]`. Unset, all."
    )
    problems: int | None = setting(
        None,
        "Problems per level",
        "每级题目数",
        "A library task's training problems at each level. Unset, what takes seconds to make, up to 8,000 in all.",
        ge=1,
        le=_MOST_PROBLEMS,
    )
    shots: int | None = setting(
        None,
        "Worked examples",
        "示例数",
        "Solved problems that go before each question of a library task, as earlier turns. Unset, none.",
        ge=0,
        le=_MOST_SHOTS,
    )
    map: Annotated[str, AfterValidator(_check_function)] | None = setting(
        None,
        "Map",
        "行映射",
        "`file.py:function`, applied to each row. What it returns updates the row, and None drops it.",
    )
    map_include: list[str] | None = setting(
        None, "Map's extra files", "映射附带文件", "Patterns for data files beside the map's file that it reads."
    )
    holdout: int | None = setting(
        None,
        "Held-out rows",
        "留出行数",
        "Rows kept for evaluation. Unset, a fifth of the prompts, up to 400, or a tenth of fewer than 500.",
        ge=0,
    )
    eval_source: str | None = setting(
        None,
        "Evaluation source",
        "评估数据",
        "A test file, folder or hub id to evaluate on, in place of `holdout`.",
        min_length=1,
    )
    eval_limit: int | None = setting(
        None, "Evaluation limit", "评估行数上限", "Evaluate on only the first held-out rows.", ge=1
    )
    eval_split: str | None = setting(
        None, "Evaluation split", "评估划分", "A split or slice to evaluate on, in place of `holdout`."
    )
    encoding: Annotated[str, AfterValidator(check_encoding)] = setting(
        "auto", "Encoding", "文件编码", "Of JSON and CSV: `auto`, or a name such as `cp1252` or `gbk`."
    )
    system: str | None = setting(None, "System prompt", "系统提示", "Used for rows that have none.")
    conversational: bool = setting(
        False, "Conversational", "对话格式", "Give rewards text prompts, and their completions, as lists of messages."
    )
    instruction: str | None = setting(
        None, "Instruction", "指令", "The prompt of rows that have none. It goes before the others' prompt."
    )
    chat_template: bool = setting(
        True, "Chat template", "对话模板", "Send text prompts as a user turn, if the model has a template."
    )
    template_options: dict[str, Any] | None = setting(
        None, "Template options", "模板参数", "Passed to the chat template: `{ enable_thinking = false }`."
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

    @property
    def label(self) -> str:
        return ", ".join(each.source for each in self.parts().values())

    @property
    def weights(self) -> dict[str, float]:
        """By name, if there are several sources."""
        if isinstance(self.source, str):
            return {}
        return {name: each.weight for name, each in zip(_names(self.source), self.source, strict=True)}

    def parts(self) -> dict[str, "OneSource"]:
        """Each source by its name, with the settings that it is read by. A single one has no name."""
        if isinstance(self.source, str):
            return {"": self.reading(self.source)}
        own = [each.model_dump(exclude_none=True, exclude={"weight", "name"}) for each in self.source]
        return {name: self.reading(**each) for name, each in zip(_names(self.source), own, strict=True)}

    def reading(self, source: str, **changes: Any) -> "OneSource":
        tasks = 1 if isinstance(self.source, str) else sum(map(names_a_task, self.source))
        values: dict[str, Any] = vars(self) | changes | {"source": source, "task_count": max(tasks, 1)}
        return OneSource.model_construct(**values)

    @property
    def test_source(self) -> "OneSource | None":
        """What is set for the training source's own sake holds only if this is the same one."""
        if not self.eval_source:
            return None
        others = () if self.eval_source == self.source else ("subset", "options", "levels")
        return self.reading(self.eval_source, revision=None, **dict.fromkeys(others))

    @model_validator(mode="after")
    def _check_tasks(self) -> Self:
        sources = [*self.parts().values(), *filter(None, [self.test_source])]
        for data in sources:
            data.check_task()
        unread: list[Table] = [] if any(data.task for data in sources) else [self]
        unread += [] if isinstance(self.source, str) else [each for each in self.source if not names_a_task(each)]
        if key := next((key for table in unread for key in TASK_KEYS if getattr(table, key)), None):
            raise ValueError(f"`{key}` is for a source that is a task, such as {PREFIX}countdown. Remove it")
        return self

    @model_validator(mode="after")
    def _check_one_evaluation_source(self) -> Self:
        if self.holdout and self.eval_split:
            raise ValueError("set `holdout` or `eval_split`, not both")
        if self.holdout and self.eval_source:
            raise ValueError("set `holdout` or `eval_source`, not both")
        names = [] if isinstance(self.source, str) else _names(self.source)
        if repeated := next((name for name in names if names.count(name) > 1), None):
            raise ValueError(
                f'two sources are both named {repeated!r}. Give one a name: {{ source = "…", name = "…" }}'
            )
        if names and self.columns.bucket:
            raise ValueError("with several sources, each is a bucket, so `columns.bucket` has no use. Unset it")
        return self


class OneSource(DataSettings):
    source: str
    # How many tasks the run mixes. They share the usual number of problems, so that it starts as soon.
    task_count: int = 1

    @property
    def task(self) -> str | None:
        """Its name in the library, if it is from there."""
        return task_name(self.source)

    def check_task(self) -> None:
        if self.task is None:
            if re.match(r"reasoning.?gym:", self.source, re.IGNORECASE):
                raise ValueError(f"write a task of the library as {PREFIX}{self.source.partition(':')[2]}")
            return
        if cause := why_not_offered(self.task):
            raise ValueError(cause)
        levels = offers()[self.task].levels
        if missing := [level for level in self.levels or () if level not in levels]:
            raise ValueError(f"{self.task} has no level {missing[0]}. Choose `levels` from {levels}")


def _names(sources: list[Source]) -> list[str]:
    """A file's stem; or, where those are alike, its folder's name, or a data set's subset."""
    paths = [PurePath(each.source.removeprefix(PREFIX).removesuffix(".gz")) for each in sources]
    stems = [path.stem if path.is_absolute() or path.suffix[1:].isalpha() else path.name for path in paths]
    names = []
    for source, path, stem in zip(sources, paths, stems, strict=True):
        longer = f"{stem}/{source.subset}" if source.subset else f"{path.parent.name}/{path.name}"
        longer = stem if names_a_task(source) else longer
        names.append(source.name or (stem if stems.count(stem) == 1 else longer))
    return names
