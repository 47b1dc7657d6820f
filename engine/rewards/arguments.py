"""What a user's reward function is called with."""

import inspect
from collections.abc import Callable
from inspect import Parameter
from typing import Any

from engine.workers.user_files import NAMED, Unusable, bind_by_name

# Likeliest first: a function that has two of these means the earlier one.
COMPLETION_NAMES = (
    *("completion", "response", "solution_str", "predict_str", "prediction", "predict", "pred", "generation"),
    *("generated", "generated_text", "model_output", "reply", "hypothesis", "candidate", "output", "text"),
)
ANSWER_NAMES = (
    *("ground_truth", "answer", "solution", "target", "reference", "label", "expected", "gold", "truth", "gt"),
    "true_answer",
)
_OF_THE_RUN = ("trainer_state", "log_metric", "log_extra")


def takes_batch(function: Callable[..., Any]) -> bool:
    """Whether it is in TRL's style, where a function names only what it needs and may read the rest from `**kwargs`."""
    parameters = inspect.signature(function).parameters
    if parameters.keys() & {"prompts", "completions"}:
        return True
    if next(iter(parameters), None) in COMPLETION_NAMES:
        return False
    if parameters.keys() & {"environments", "completion_ids"}:
        return True
    if parameters.keys() & COMPLETION_NAMES or all(each.kind is not each.VAR_KEYWORD for each in parameters.values()):
        return False
    code = getattr(inspect.unwrap(getattr(function, "func", function)), "__code__", None)
    return (code is not None and "completions" in code.co_consts) or all(
        each.kind is each.VAR_KEYWORD or each.default is not each.empty or name in _OF_THE_RUN
        for name, each in parameters.items()
    )


def call_on_one(
    function: Callable[..., Any], completion: str, answer: Any, row: dict[str, Any], others: dict[str, Any]
) -> Any:
    """`others` holds the prompt, and whatever else is offered by name.

    A function that names no completion takes it first, and one that names no answer takes it next.
    """
    parameters = inspect.signature(function).parameters
    named = [name for name, each in parameters.items() if each.kind in NAMED]
    if len(named) < 2 and any(each.kind is Parameter.VAR_POSITIONAL for each in parameters.values()):
        return function(completion, answer)
    own = completion_parameter(function)
    if own in row and own not in (*COMPLETION_NAMES, *ANSWER_NAMES):
        raise Unusable(f"its first parameter, '{own}', is a column of the data. Name the completion `response`")
    offered = row | others
    for name in (name for name in named if name in ANSWER_NAMES and name != own):
        # The answer's own column comes as it was written.
        if name not in row or name in ("ground_truth", "answer") or _is_spelled(row[name], answer):
            offered[name] = answer
    if named[0] == own and len(named) > 1 and (second := parameters[named[1]]).kind is not Parameter.KEYWORD_ONLY:
        is_free = second.name not in offered and not set(named[2:]) & set(ANSWER_NAMES)
        is_answers_column = second.name in row and _is_spelled(row[second.name], answer)
        if (is_free and not isinstance(second.default, int | float)) or is_answers_column:
            offered[second.name] = answer
    bound = bind_by_name(function, offered | {own: completion}, list(row))
    return function(*bound.args, **bound.kwargs)


def completion_parameter(function: Callable[..., Any]) -> str:
    names = list(inspect.signature(function).parameters)
    if known := next((name for name in COMPLETION_NAMES if name in names), None):
        return known
    if not names or names[0] in ("prompt", "question", "data_source", "ground_truth"):
        raise Unusable("it must take (response, ground_truth) or (prompts, completions, **columns)")
    return "completion" if names[0] in ("environment", "turns") else names[0]


def _is_spelled(value: Any, answer: Any) -> bool:
    return str(value).lower() == str(answer).lower()
