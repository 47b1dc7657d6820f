"""A proposal's settings, with steps, batches and limits that suit the size of the data and the machine."""

import math
from pathlib import Path
from typing import Any

from engine.core.control import Control
from engine.core.errors import InputError
from engine.core.progress import watched
from engine.core.records import as_turns
from engine.data.dataset import load_dataset
from engine.data.sources import TASKS, has_validation_file
from engine.methods.base import Method, RowKind
from engine.methods.catalogue import METHODS
from engine.settings import Settings
from engine.settings.data import DataSettings
from engine.settings.judge import JUDGE
from engine.settings.keys import Changes, flatten, with_changes
from engine.settings.loading import validate
from engine.settings.tables import PER_PROMPT
from presets import with_bundled_paths
from sessions.editing.starting import AFTER_SFT, SFT_FIRST
from sessions.formatting.wording import question
from sessions.new import models
from sessions.new.answers import OWN
from sessions.new.proposal import Proposal

OWN_FUNCTION = "my_reward"
# However short the answers, these need room to work them out, or have no answers to go by.
_LEAST_LIMITS = {"final_number": 192, "math_verify": 256, "unit_tests": 256, JUDGE: 96}
# For a task whose prompts have no worked examples to show a short reply.
ROOM_TO_REASON = 512
_LIMIT_WITHOUT_ANSWERS, _MOST_LIMIT, _MOST_ROW_TOKENS = 192, 4096, 16384
# What a CPU samples in ten or twenty minutes, for the smallest models.
_CPU_TOKENS = 16_000
# A smaller model has no general knowledge to keep.
_TOY_BYTES = 50e6


def recipe(proposal: Proposal, own_file: Path) -> list[Changes]:
    """Of each run in turn: one, or SFT and then the method. `own_file` is for a reward that is still to be written."""
    method, source = proposal.method, proposal.source
    if proposal.sft_first and not method.needs.rewards:
        raise InputError(f"--sft-first: {method.name} does not learn from rewards, so it needs no SFT first.")
    limit = _completion_limit(proposal)
    held_out = _held_out_rows(proposal, limit)
    shared = {"model.name": proposal.model, "data.source": source.changes["data.source"]}
    shared |= proposal.data | _data(proposal, held_out)
    rows, rewards = max(1, source.size - held_out), _reward(proposal, own_file)
    run = shared | _training(proposal, method, rows, limit) | rewards
    if not proposal.sft_first:
        return [_with(run, source.changes)]
    if not proposal.answers.texts:
        raise InputError("--sft-first: the rows have no answers to learn from. Name their column with --answer.")
    first = shared | _training(proposal, METHODS["sft"].model_construct(name="sft"), rows, limit) | rewards
    of_both = {
        key: value for key, value in source.changes.items() if not key.startswith(("method.", "train.", "sweep"))
    }
    return [_with(first, of_both), _with(run | AFTER_SFT, source.changes)]


def checked(proposal: Proposal, runs: list[Changes], control: Control) -> list[Settings]:
    """Every row is read, so that what is written runs as it is."""
    every, size = [validate(with_changes({}, run)) for run in runs], proposal.source.size
    proposal.answers.check_rows(watched(range(size), control, "checking the rows", size), proposal.reward)
    for settings in every:
        load_dataset(with_bundled_paths(settings).data, control, settings.method)
    return every


def without_thinking(model: str) -> Changes:
    return {"data.template_options": {"enable_thinking": False}} if models.may_think(model) else {}


def limit_for(model: str, answers: list[str], least: int = 0) -> int:
    """Half as much again as the answers take, with room for a fence or a few words around them."""
    return min(max(_rounded(1.5 * _usual_most(model, answers) + 12, 16), least or 32), _MOST_LIMIT)


def _with(run: Changes, own: Changes) -> Changes:
    proposed = with_changes({}, {key: value for key, value in run.items() if value is not None})
    return flatten(with_changes(proposed, own))


def _data(proposal: Proposal, held_out: int) -> Changes:
    data = proposal.source.settings({})
    is_task = data.task or data.source in TASKS
    has_own_tests = is_task or data.eval_source or data.eval_split or has_validation_file(data)
    of_each = max(held_out // data.task_count, 16)
    changes: Changes = {"data.eval_limit": of_each} if has_own_tests else {"data.holdout": held_out}
    if proposal.examples.has_images and models.this_machine().is_cpu:
        changes["data.image_splitting"] = False
    changes |= without_thinking(proposal.model)
    rows = proposal.answers.rows.values()
    prompts = ["\n".join(question([turn]) for turn in as_turns(row.prompt)) for row in rows if row.prompt]
    prompt = _usual_most(proposal.model, prompts)
    responses = [response.text for row in rows for response in row.responses]
    whole = prompt + _usual_most(proposal.model, [*proposal.answers.texts, *responses])
    for key, tokens in (("max_prompt_length", prompt), ("max_length", whole)):
        if (needed := _rounded(1.1 * tokens + 256, 512)) > DataSettings.model_fields[key].default:
            changes[f"data.{key}"] = min(needed, _MOST_ROW_TOKENS)
    return changes


def _held_out_rows(proposal: Proposal, limit: int) -> int:
    """A fifth of the rows, unless evaluating them would take longer than training."""
    most = 200
    if models.this_machine().is_cpu:
        most = 16 if proposal.examples.has_images else 24 if limit > 128 else 48
    size = proposal.source.size
    return min(max(size // 5, 1), most, size - 1)


def _training(proposal: Proposal, method: Method, rows: int, limit: int) -> Changes:
    is_cpu, changes = models.this_machine().is_cpu, dict[str, Any]({"method.name": method.name})
    if "teacher_model" in type(method).model_fields:
        changes["method.teacher_model"] = proposal.second_model("teacher")
        changes["method.lmbda"] = None if proposal.answers.texts else 1.0
    if "max_completion_length" in type(method).model_fields:
        changes["method.max_completion_length"] = limit
        batch = min(rows, 2 if is_cpu else 4)
        most = max(10, _CPU_TOKENS // (16 * limit)) if is_cpu else 300
        steps = min(max(math.ceil(2 * rows / batch), 10), most)
    else:
        batch = min(rows, 4 if is_cpu or rows < 1000 else 8)
        # One pass, or up to five where that would be too few steps to learn from.
        steps = max(math.ceil(rows / batch), min(SFT_FIRST["train.steps"], math.ceil(5 * rows / batch)))
        steps = min(steps, 150 if is_cpu else 2000)
    if method.needs.rows is RowKind.RESPONSES and proposal.reward:
        changes |= SFT_FIRST | {"train.eval_max_length": limit}
    changes |= {"train.steps": steps, "train.batch_size": batch}
    changes["train.eval_every"] = math.ceil(steps / (2 if is_cpu else 5))
    if method.writes and not ((model := models.model_named(proposal.model)) and 0 < model.size < _TOY_BYTES):
        changes["train.replay"] = 0.1
    if method.compares_completions:
        changes["curriculum.mode"] = PER_PROMPT
    return changes | ({"train.eval_temperature": 0.0} if method.needs.rewards else {})


def _completion_limit(proposal: Proposal) -> int:
    may_reason = proposal.source.tasks and not proposal.source.changes["data.shots"]
    least, texts = ROOM_TO_REASON if may_reason else _LEAST_LIMITS.get(proposal.reward, 0), proposal.answers.texts
    return limit_for(proposal.model, texts, least) if texts else max(_LIMIT_WITHOUT_ANSWERS, least)


def _usual_most(model: str, texts: list[str]) -> int:
    """The tokens that all but one text in a hundred stay within."""
    lengths = sorted(models.count_tokens(model, [text[: 8 * _MOST_ROW_TOKENS] for text in texts]))
    return lengths[math.ceil(0.99 * len(lengths)) - 1] if lengths else 0


def _rounded(number: float, unit: int) -> int:
    return unit * math.ceil(number / unit)


def _reward(proposal: Proposal, own_file: Path) -> Changes:
    file, _, name = (f"{own_file}:{OWN_FUNCTION}" if proposal.reward == OWN else proposal.reward).rpartition(":")
    options: dict[str, Any] = {"file": file} if file else {"function": name}
    if name == JUDGE and not file:
        options |= {"model": proposal.second_model(JUDGE), "rubric": proposal.rubric}
        options["show_answer"] = bool(proposal.answers.texts) or None
        options["show_images"] = False if proposal.examples.has_images else None
    if name == "choice" and not file:
        options["labels"] = proposal.answers.labels or None
    return {f"rewards.{name}.{option}": value for option, value in options.items()} if name else {}
