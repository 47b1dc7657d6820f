"""One `[[rewards]]` entry."""

import json
from pathlib import Path
from typing import Annotated, Any, Self

import regex
from pydantic import BeforeValidator, field_validator, model_validator

from engine.core.declaration import Table, setting
from engine.core.errors import nearest
from engine.core.limits import CODE_SECONDS, MOST_CODE_SECONDS, MOST_PATTERN_LENGTH
from engine.host.secrets import with_references
from engine.settings import fields
from engine.settings.json_schema import checked_schema
from engine.settings.judge import JUDGE, JUDGE_DEFAULTS, check_judge, checked_url, checked_variable
from engine.settings.library import TASK_REWARD

UNIT_TESTS = "unit_tests"
_DEFAULTS: dict[str, dict[str, Any]] = {JUDGE: JUDGE_DEFAULTS, UNIT_TESTS: {"timeout": CODE_SECONDS, "concurrency": 4}}
# Each built-in reward and the options it reads.
BUILT_IN_OPTIONS: dict[str, tuple[str, ...]] = {
    "exact_match": ("case_sensitive",),
    "cer": (),
    "ocr_combined": ("case_sensitive",),
    "final_number": (),
    "json_match": ("json_schema",),
    "choice": ("labels",),
    TASK_REWARD: (),
    UNIT_TESTS: ("partial_credit", "tests"),
    "regex": ("pattern",),
    "length": ("min_length", "max_length"),
    "soft_overlong": ("max_completion_len", "soft_punish_cache"),
    JUDGE: ("rubric", "model", "url", "api_key_env", "show_answer", "show_images"),
}
# Rewards that come as a file, which a session copies so that it can be edited.
_EDITABLE = Path(__file__).resolve().parents[1] / "rewards" / "editable"
EDITABLE_FILES = {"latex": _EDITABLE / "latex.py", "math_verify": _EDITABLE / "symbolic.py"}
READY_MADE = [*BUILT_IN_OPTIONS, *EDITABLE_FILES]
# Where one of these scores a run, its completions are transcriptions, to be compared character by character.
TRANSCRIPTION_REWARDS = ("cer", "ocr_combined", "latex")


class RewardSettings(Table):
    name: str = setting(
        ...,
        "Name",
        "名称",
        "Its name in scores and in `--set`: letters, digits, `_` and `-`.",
        pattern=r"^[\w-]+$",
    )
    weight: float = setting(1.0, "Weight", "权重", "Multiplies the score. At 0 it is shown but not trained on.")
    file: str | None = setting(None, "File", "文件", "The Python file that defines it. Unset, it is a built-in.")
    function: str | None = setting(None, "Function", "函数", "The function or built-in to call, if not `name`.")
    include: list[str] | None = setting(
        None, "Extra files", "附带文件", "Patterns for data files beside `file` that the function reads."
    )
    timeout: float = setting(30.0, "Time limit", "时间限制", "Seconds that one call may take.", gt=0)
    args: dict[str, Any] | None = setting(
        None, "Arguments", "函数参数", "Passed to a file's function by name: `{ tolerance = 0.01 }`."
    )
    retries: int = setting(
        0,
        "Retries",
        "重试次数",
        "How often a call that raises, crashes or runs out of time is made again.",
        ge=0,
        le=20,
    )
    concurrency: int = setting(
        1,
        "Concurrency",
        "并发数",
        "Calls that may run at once. A function of many completions gets them in that many parts.",
        ge=1,
        le=1024,
    )
    case_sensitive: bool | None = setting(
        None, "Keep case", "区分大小写", "`exact_match`, `ocr_combined`: tell `a` from `A`."
    )
    json_schema: str | None = setting(
        None, "JSON Schema", "JSON 模式", "`json_match`: a schema that the reply must fit, or the path of its file."
    )
    labels: Annotated[list[fields.Name] | None, BeforeValidator(fields.as_list)] = setting(
        None, "Labels", "标签", "`choice`: all the labels that a reply may name."
    )
    partial_credit: bool | None = setting(
        None, "Partial credit", "部分得分", "`unit_tests`: score the share of the tests that pass."
    )
    tests: str | None = setting(
        None, "Tests' column", "测试列", "`unit_tests`: the column that holds the tests. Unset, one with a usual name."
    )
    pattern: str | None = setting(None, "Pattern", "正则表达式", "`regex`: what the completion must contain.")
    min_length: int | None = setting(
        None, "Shortest", "最短长度", "`length`: the fewest characters that score 1. Unset, 1.", ge=0
    )
    max_length: int | None = setting(
        None, "Longest", "最长长度", "`length`: the most characters that score 1. Unset, 100.", ge=1
    )
    max_completion_len: int | None = setting(
        None,
        "Penalty's limit",
        "惩罚上限长度",
        "`soft_overlong`: the tokens at which it reaches −1. Unset, the completion limit.",
        ge=1,
    )
    soft_punish_cache: int | None = setting(
        None,
        "Penalty's ramp",
        "惩罚缓冲长度",
        "`soft_overlong`: the tokens before that over which it falls from 0. Unset, a fifth.",
        ge=1,
    )
    rubric: str | None = setting(None, "Rubric", "评分标准", "`judge`: a question to which yes is the good answer.")
    model: str | None = setting(
        None,
        "Judge's model",
        "评审模型",
        "`judge`: a hub id or a folder, or with `url` the endpoint's name for it.",
    )
    url: str | None = setting(
        None, "Endpoint", "接口地址", "`judge`: an OpenAI-compatible address. Unset, the model runs in MLX."
    )
    api_key_env: str | None = setting(
        None, "Key's variable", "密钥变量名", "`judge`: the name of the variable that holds the key, never the key."
    )
    show_answer: bool | None = setting(None, "Show answer", "提供答案", "`judge`: let it read the row's answer.")
    show_images: bool | None = setting(
        None, "Show images", "提供图像", "`judge`: with false, it reads only the text of a row that has images."
    )

    @property
    def is_judge(self) -> bool:
        return self.file is None and self.callee == JUDGE

    @property
    def runs_code(self) -> bool:
        return self.file is None and self.callee == UNIT_TESTS

    @property
    def is_task(self) -> bool:
        return self.file is None and self.callee == TASK_REWARD

    @property
    def callee(self) -> str:
        return self.function or self.name

    @property
    def needs_answer(self) -> bool:
        compares = self.callee in ("exact_match", "cer", "ocr_combined", "final_number", "json_match", "choice")
        return self.file is None and not self.json_schema and (compares or bool(self.show_answer))

    @property
    def length_range(self) -> tuple[int, int]:
        return 1 if self.min_length is None else self.min_length, self.max_length or 100

    @model_validator(mode="before")
    @classmethod
    def _fill_in(cls, written: Any) -> Any:
        if isinstance(written, dict) and written.get("file") is None:
            if (callee := str(written.get("function") or written.get("name"))) in _DEFAULTS:
                return _DEFAULTS[callee] | written
            file = EDITABLE_FILES.get(callee)
            return written | {"file": str(file)} if file else written
        return written

    @model_validator(mode="after")
    def _check_options(self) -> Self:
        if self.file is None and self.callee not in BUILT_IN_OPTIONS:
            raise ValueError(
                f"there is no built-in '{self.callee}' (nearest: '{nearest(self.callee, READY_MADE)}'). "
                f"Use one of {', '.join(READY_MADE)}, or set `file` to the Python file that defines it"
            )
        built_in = None if self.file else self.callee
        for owner, options in BUILT_IN_OPTIONS.items():
            for option in options:
                if option not in BUILT_IN_OPTIONS.get(built_in or "", ()) and getattr(self, option) is not None:
                    raise ValueError(f"`{option}` applies to the built-in '{owner}' only. Remove it")
        if self.is_judge:
            check_judge(self.rubric, self.model, self.url, self.api_key_env, self.args)
        elif built_in and self.args:
            raise ValueError("`args` go to a function in a `file`. A built-in's options are settings of their own")
        if self.runs_code and self.timeout > MOST_CODE_SECONDS:
            raise ValueError(f"`timeout` is past the limit of {MOST_CODE_SECONDS:,} s for a reply's code. Lower it")
        if built_in == "regex":
            self._check_pattern()
        if self.length_range[0] > self.length_range[1]:
            raise ValueError(f"`min_length` is above `max_length` ({self.length_range[1]}). Raise `max_length`")
        return self

    _check_schema = field_validator("json_schema", mode="before")(checked_schema)
    _check_url = field_validator("url", mode="before")(checked_url)
    _check_variable = field_validator("api_key_env", mode="before")(checked_variable)

    @field_validator("args")
    @classmethod
    def _check_arguments_are_plain(cls, written: dict[str, Any] | None) -> dict[str, Any] | None:
        try:
            json.dumps(written, allow_nan=False)
        except (TypeError, ValueError):
            raise ValueError(
                "give text, finite numbers, true or false, lists and tables. Put a date in quotes"
            ) from None
        return with_references(written)

    def _check_pattern(self) -> None:
        if self.pattern is None:
            raise ValueError("the built-in 'regex' needs a `pattern`")
        if _written_out_length(self.pattern) > MOST_PATTERN_LENGTH:
            raise ValueError(
                f"`pattern`, with its repeats written out, is past the limit of {MOST_PATTERN_LENGTH:,} characters"
            )
        try:
            regex.compile(self.pattern)
        except (regex.error, RecursionError, OverflowError) as error:
            raise ValueError(f"`pattern` is not a regular expression: {error}") from error


def _written_out_length(pattern: str) -> int:
    """Compiling makes a copy for each repeat that is required, so nested counts multiply."""
    groups: list[list[int]] = [[]]
    for part in regex.finditer(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*+\]|\{\s*([0-9]{1,18})[0-9,\s]*\}|\S", pattern):
        if part[0] == "(":
            groups.append([])
        elif part[0] == ")" and len(groups) > 1:
            inner = sum(groups.pop())
            groups[-1].append(min(inner, MOST_PATTERN_LENGTH + 1))
        elif part[1] and groups[-1]:
            groups[-1][-1] *= max(1, int(part[1]))
        else:
            groups[-1].append(1)
    return sum(map(sum, groups))
