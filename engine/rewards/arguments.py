"""What a user's reward function is called with. Like `child.py`, which loads it, it imports nothing of Tiller's."""

import inspect
from collections.abc import Callable
from inspect import Parameter
from typing import Any

# Likeliest first: a function that has two of these means the earlier one.
COMPLETION_NAMES = (
    *("completion", "response", "solution_str", "predict_str", "prediction", "predict", "pred", "generation"),
    *("generated", "generated_text", "model_output", "reply", "hypothesis", "candidate", "output", "text"),
)
ANSWER_NAMES = (
    *("ground_truth", "answer", "solution", "target", "reference", "label", "expected", "gold", "truth", "gt"),
    "true_answer",
)
_NAMED = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)


class Unusable(Exception):
    """The user's code ran, but broke the contract."""


def takes_batch(function: Callable[..., Any]) -> bool:
    return not {"prompts", "completions"}.isdisjoint(inspect.signature(function).parameters)


def bind_by_name(function: Callable[..., Any], offered: dict[str, Any], columns: list[str]) -> inspect.BoundArguments:
    """Each parameter gets the value of its name, and `**kwargs` all the others."""
    signature = inspect.signature(function)
    bound, rest = signature.bind_partial(), dict(offered)
    for name, parameter in signature.parameters.items():
        if parameter.kind is Parameter.VAR_KEYWORD:
            bound.arguments[name] = rest
        elif name in rest and parameter.kind in _NAMED:
            bound.arguments[name] = rest.pop(name)
        elif parameter.default is Parameter.empty and parameter.kind in _NAMED:
            raise Unusable(f"it asks for '{name}', but the data's columns are: {', '.join(columns)}")
    bound.apply_defaults()
    return bound


def call_on_one(
    function: Callable[..., Any], completion: str, answer: Any, row: dict[str, Any], others: dict[str, Any]
) -> Any:
    """`others` holds the prompt, and whatever else is offered by name.

    A function that names no completion takes it first, and one that names no answer takes it next.
    """
    parameters = inspect.signature(function).parameters
    named = [name for name, each in parameters.items() if each.kind in _NAMED]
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
    return names[0]


def _is_spelled(value: Any, answer: Any) -> bool:
    return str(value).lower() == str(answer).lower()
