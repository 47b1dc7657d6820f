"""Finds the rewards that say whether a completion is correct, from what each reads. It runs none of their code."""

import ast
from contextlib import suppress
from enum import IntEnum
from pathlib import Path

from engine.methods.success import Candidates, Success
from engine.rewards.arguments import ANSWER_NAMES, COMPLETION_NAMES
from engine.settings import Settings
from engine.settings.rewards import TRANSCRIPTION_REWARDS, RewardSettings

Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
# What a function is offered about the completions or the run, which tells nothing of what is right.
_NOT_OF_THE_ROW = (
    *COMPLETION_NAMES,
    *("completions", "completion_ids", "completions_ids", "trainer_state", "log_metric", "log_extra"),
)


class Reads(IntEnum):
    """The more a reward reads, the likelier it is to measure correctness."""

    COMPLETION = 0
    ROW = 1
    ANSWER_BY_DEGREE = 2
    ANSWER = 3


def success_candidates(settings: Settings) -> Candidates:
    """The paths of the reward files must be whole."""
    rewards = settings.rewards if settings.method.needs.model else []
    reads = {reward.name: _reads(reward, settings) for reward in rewards if reward.weight >= 0}
    reads = {name: each for name, each in reads.items() if each > Reads.COMPLETION}
    likeliest = [name for name in reads if reads[name] == max(reads.values())]
    if settings.named_success and settings.method.needs.model:
        likeliest = [settings.named_success]
    others = [name for name in reads if name not in likeliest]
    return Candidates(*(tuple(_measure(name, settings) for name in names) for names in (likeliest, others)))


def rewards_of_form(settings: Settings) -> list[str]:
    """Those that read nothing but the completion, and so cannot know whether it is right."""
    return [reward.name for reward in settings.rewards if _reads(reward, settings) is Reads.COMPLETION]


def _measure(name: str, settings: Settings) -> Success:
    measure = settings.bandit_success if name == settings.bandit_success.reward else Success(name)
    # A judge's probability never reaches 1, so a completion passes where yes is the likelier.
    if measure == Success(name) and any(judge.name == name for judge in settings.judges):
        return Success(name, high=0.5)
    return measure


def _reads(reward: RewardSettings, settings: Settings) -> Reads:
    if reward.callee in TRANSCRIPTION_REWARDS:
        return Reads.ANSWER_BY_DEGREE
    is_built_in_check = reward.needs_answer or reward.json_schema or reward.runs_code or reward.is_task
    if is_built_in_check or reward == settings.environment_reward:
        return Reads.ANSWER
    if not reward.file:
        return Reads.ROW if reward.is_judge else Reads.COMPLETION
    if (function := _definition(Path(reward.file), reward.callee)) is None:
        return Reads.ROW  # It comes from a package or a factory, and may read anything.
    used = _used_arguments(function) - set(reward.args or ()) - set(_NOT_OF_THE_ROW)
    if used & {*ANSWER_NAMES, settings.data.columns.answer}:
        return Reads.ANSWER
    return Reads.ROW if used else Reads.COMPLETION


def _definition(file: Path, name: str) -> Function | None:
    """The last in that file, or in a file beside it from which it is imported."""
    with suppress(OSError, SyntaxError, ValueError, RecursionError):
        for node in reversed(ast.parse(file.read_bytes()).body):
            match node:
                case ast.FunctionDef() | ast.AsyncFunctionDef() if node.name == name:
                    return node
                case ast.Assign(targets=[ast.Name(id=target)], value=ast.Call(args=[ast.Name(id=wrapped), *_])) if (
                    target == name
                ):  # A partial, or a decorator applied by hand.
                    name = wrapped
                case ast.Assign(targets=[ast.Name(id=target)], value=value) if target == name:
                    return value if isinstance(value, ast.Lambda) else None
                case ast.ImportFrom(module=str(module), names=aliases):
                    if alias := next((each for each in aliases if (each.asname or each.name) == name), None):
                        return _definition(file.parent / f"{module.replace('.', '/')}.py", alias.name)
    return None


def _used_arguments(function: Function) -> set[str | None]:
    """By the names under which they are offered. What it takes from `**kwargs` counts too."""
    nodes, arguments = list(ast.walk(function)), function.args
    loaded = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}
    places = [each.arg for each in arguments.posonlyargs + arguments.args]
    used: set[str | None] = {*loaded.intersection(places + [each.arg for each in arguments.kwonlyargs])}
    if places and not {"prompts", "completions"} & {*places} and places[0] not in ("prompt", "question", "data_source"):
        # A function of one completion takes it first and the answer next, whatever it calls them.
        has_default = len(places) - len(arguments.defaults) < 2
        if places[1:2] and places[1] in used and not has_default and places[1] not in _NOT_OF_THE_ROW:
            used.add(places[1] if places[1] in ("prompt", "question") else "answer")
        used -= {places[0]} - set(ANSWER_NAMES)
    rest = {each.arg for each in (arguments.kwarg, arguments.vararg) if each}
    keys = [key for node in nodes if (key := _key_taken(node, rest))]
    # If it hands them on whole, there is no telling which of them are read.
    is_handed_on = sum(isinstance(node, ast.Name) and node.id in rest for node in nodes) > len(keys)
    return used | {*keys} | (rest if is_handed_on else set())


def _key_taken(node: ast.AST, names: set[str]) -> str | None:
    match node:
        case (
            ast.Subscript(value=ast.Name(id=name), slice=ast.Constant(value=str(key)))
            | ast.Call(func=ast.Attribute(value=ast.Name(id=name)), args=[ast.Constant(value=str(key)), *_])
        ) if name in names:
            return key
    return None
