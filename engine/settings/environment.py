"""The `[environment]` table, and the reward that its class brings."""

import ast
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, model_validator

from engine.core.declaration import Table, setting
from engine.core.user_code import Code
from engine.settings import fields

# The source of a run whose `reset` makes up every task: rows that hold nothing.
MADE_UP_TASKS = "environment:reset"
OWN_REWARD = "get_reward"
PYTHON_TOOL = "python"
# It stands in for the file of a run whose only tool is built in.
_NO_TOOLS = Path(__file__).resolve().parents[1] / "environments" / "editable" / "tools.py"
_HELD_OUT_TASKS = 64


class EnvironmentSettings(Table):
    file: str = setting(..., "File", "文件", "The Python file that defines the class or the tools.", min_length=1)
    name: str | None = setting(
        None, "Class", "类名", "A class in that file. Each episode gets an instance of its own.", pattern=r"^\w+$"
    )
    tools: Annotated[list[str] | None, BeforeValidator(fields.as_list)] = setting(
        None, "Tools", "工具", "Plain functions in that file, which the model may call."
    )
    respond: Literal["hook", "tool"] | None = setting(
        None, "Role of respond", "respond 的用途", "What the class's `respond` method is. Unset, its signature tells."
    )
    max_turns: int = setting(8, "Most turns", "最多轮数", "How many turns the model gets in an episode.", ge=1, le=1000)
    timeout: float = setting(30.0, "Time limit", "时间限制", "Seconds that one call may take.", gt=0, le=86400)
    concurrency: int | None = setting(
        None,
        "Concurrency",
        "并发数",
        "Calls that may run at once, in threads. Unset, plain functions run one at a time, and `async` ones overlap.",
        ge=1,
        le=1024,
    )
    include: list[str] | None = setting(
        None, "Extra files", "附带文件", "Patterns for data files beside `file` that the environment reads."
    )

    @model_validator(mode="before")
    @classmethod
    def _fill_in(cls, written: Any) -> Any:
        if isinstance(written, dict) and fields.as_list(written.get("tools")) == [PYTHON_TOOL]:
            return written if written.get("name") else {"file": str(_NO_TOOLS)} | written
        return written

    @model_validator(mode="after")
    def _check_it_names_something(self) -> Self:
        if not (self.name or self.tools):
            raise ValueError("give `name`, a class in the file, or `tools`, a list of its functions")
        if repeated := next((name for name in self.tools or () if (self.tools or []).count(name) > 1), None):
            raise ValueError(f"`tools` has '{repeated}' twice")
        return self


def is_own_reward(function: object) -> bool:
    return isinstance(function, str) and function.endswith(f".{OWN_REWARD}")


def with_what_it_implies(document: dict[str, Any]) -> dict[str, Any]:
    """A class needs no data. Its `get_reward` is a `[[rewards]]` entry of its name, which follows its file."""
    table, rewards, data = document.get("environment"), document.get("rewards", []), document.get("data", {})
    if not (isinstance(rewards, list) and all(isinstance(each, dict) for each in rewards)):
        return document
    table = table if isinstance(table, dict) else {}
    name = table.get("name")
    own = {"name": name, "file": table.get("file"), "function": f"{name}.{OWN_REWARD}"}

    def is_own(reward: dict[str, Any]) -> bool:
        is_bare = not (reward.get("file") or reward.get("function"))
        return bool(name) and (reward.get("function") == own["function"] or (is_bare and reward.get("name") == name))

    kept = [
        own | each | {"file": own["file"]} if is_own(each) else each
        for each in rewards
        if is_own(each) or not is_own_reward(each.get("function"))
    ]
    if not (isinstance(name, str) and isinstance(own["file"], str)):
        return document if kept == rewards else document | {"rewards": kept}
    table = document.get("method")
    has_reward_model = isinstance(table, dict) and table.get("reward_model")
    document = document | {"rewards": kept or ([] if has_reward_model else [own])}
    if isinstance(data, dict) and "source" not in data:
        document["data"] = {"source": MADE_UP_TASKS, "eval_limit": _HELD_OUT_TASKS} | data
    return document


def has_own_reward(code: Code, name: str) -> bool | None:
    """Read from the source, which may not be run yet. None if a factory or a package's class hides the answer."""
    classes: dict[str, ast.ClassDef] = {}
    for file, text in code.items():
        with suppress(SyntaxError, ValueError):  # Running it will say what is wrong.
            nodes = ast.walk(ast.parse(text.encode("utf-8", "surrogateescape") if file.endswith(".py") else ""))
            classes = {node.name: node for node in nodes if isinstance(node, ast.ClassDef)} | classes
    waiting, is_known = [name], True
    while waiting:
        if (found := classes.pop(each := waiting.pop(), None)) is None:
            is_known &= each in ("object", "ABC")
        elif any(getattr(node, "name", None) == OWN_REWARD for node in found.body):
            return True
        else:
            waiting += [ast.unparse(base).rpartition(".")[2] for base in found.bases]
    return False if is_known else None
