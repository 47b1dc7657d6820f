"""The questions of a new run. The terminal and the app only show them, and bring back the replies."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from engine.core.control import Control
from engine.core.errors import InputError, Message
from engine.data.images import without_pixels
from engine.methods.base import RowKind
from engine.methods.catalogue import METHODS
from engine.settings.judge import JUDGE
from engine.settings.loading import anchor_changes
from sessions.formatting.wording import one_line, question
from sessions.new import models
from sessions.new.answers import REWARDS
from sessions.new.columns import Column
from sessions.new.proposal import COLUMN_ROLES, Proposal

METHOD_SUMMARIES = {
    "grpo": Message("Samples several answers, and learns from their rewards."),
    "gspo": Message("As grpo, with one ratio for a whole answer."),
    "dapo": Message("As grpo, with a wider upper clip and no KL."),
    "dr_grpo": Message("As grpo, without its bias toward long answers."),
    "cispo": Message("As grpo, with clipped weights in place of clipped updates."),
    "sft": Message("Imitates the responses."),
    "dpo": Message("Prefers the chosen response of each pair."),
    "cpo": Message("As dpo, with no reference model."),
    "simpo": Message("As dpo, by mean log-probability and with no reference."),
    "orpo": Message("Imitates the chosen response, and avoids the rejected."),
    "kto": Message("Learns from responses labelled true or false."),
    "gkd": Message("Learns from a larger model, token by token."),
    "ppo": Message("Learns from rewards, with a critic."),
    "reward": Message("Trains a reward model on the pairs."),
}
NONE = Message("(none)")
_LONGEST_SHOWN = 400
_BROUGHT_BY_A_TASK = (*COLUMN_ROLES, "instruction", "reward")


@dataclass(frozen=True)
class Question:
    """`options` are the replies on offer, each with a remark. The first is the proposed one, and "" is none.

    `other` says what else may be typed, if anything may.
    """

    key: str
    title: Message
    options: dict[str, str]
    other: str = ""


@dataclass(frozen=True)
class Interview:
    """A reply that takes what was proposed is not a choice, and leaves the rest of the proposal as it was."""

    proposal: Proposal
    accepted: frozenset[str] = field(default_factory=frozenset)

    def next_question(self) -> Question | None:
        settled = {*self.accepted, *self.proposal.chosen, *(_BROUGHT_BY_A_TASK if self.proposal.source.tasks else ())}
        waiting = (key for key in _QUESTIONS if key not in settled)
        return next(filter(None, (_QUESTIONS[key](self.proposal) for key in waiting)), None)

    def after(self, asked: Question, reply: str, control: Control) -> "Interview":
        if reply == next(iter(asked.options)) and asked.key != "model":
            return replace(self, accepted=self.accepted | {asked.key})
        return replace(self, proposal=choosing(self.proposal, {asked.key: reply}, control))


def choosing(proposal: Proposal, choices: dict[str, str], control: Control) -> Proposal:
    """A choice that cannot work is refused at once, while it can still be asked again."""
    chosen = proposal.chosen | choices
    for key in choices.keys() & {"model", "teacher", JUDGE}:
        chosen[key] = anchor_changes({"model.name": chosen[key]}, Path.cwd())["model.name"]
        models.look_up(chosen[key], control)
    if ":" in choices.get("reward", ""):
        file, _, function = choices["reward"].rpartition(":")
        if not (path := Path(file).expanduser().absolute()).is_file():
            raise InputError(Message("There is no file {path}.", path=path))
        chosen["reward"] = f"{path}:{function}"
    proposal = replace(proposal, chosen=chosen)
    if proposal.roles and "model" in choices and proposal.examples.has_images and models.is_text_only(proposal.model):
        raise InputError(Message("The rows have images, and {model} reads only text.", model=choices["model"]))
    if "reward" in choices:
        proposal.answers.check_rows(proposal.answers.rows, proposal.reward)
    return proposal


def preview(proposal: Proposal) -> list[tuple[str, str]]:
    """The first row as the model will get it, in parts with their labels."""
    examples = proposal.examples
    first = examples[examples.usable[0] if examples.usable else 0]
    prompt = examples.model_input(first) if first.prompt else []
    turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    parts: list[tuple[str, str]] = [(turn["role"], question([turn])) for turn in turns]
    for response in first.responses:
        parts.append((Message("to learn") if response.is_desirable else Message("to avoid"), response.text))
    if not first.responses and first.answer is not None:
        parts.append((Message("answer"), proposal.answers.texts[0] if proposal.answers.texts else ""))
    return [(label, text[:_LONGEST_SHOWN] + "…" * (len(text) > _LONGEST_SHOWN)) for label, text in parts]


def _column_options(proposal: Proposal, role: str, taken: tuple[str, ...], may_be_none: bool) -> dict[str, str]:
    roles, sample = proposal.roles, proposal.source.sample
    used = {roles.get(each) for each in (*taken, "image", "chosen", "rejected")}
    names = [roles.get(role, ""), *(name for name in proposal.source.columns if name not in used), ""]
    firsts = {name: Column.of(name, sample).values[:1] or [""] for name in names if name or may_be_none}
    return {name: one_line(str(without_pixels(first))[:_LONGEST_SHOWN]) for name, (first,) in firsts.items()}


def _prompt(proposal: Proposal) -> Question | None:
    options = _column_options(proposal, "prompt", (), bool(proposal.roles.keys() & {"image", "chosen"}))
    return Question("prompt", Message("Which column is the prompt?"), options) if len(options) > 1 else None


def _answer(proposal: Proposal) -> Question | None:
    options = _column_options(proposal, "answer", ("prompt",), True)
    is_open = len(options) > 1 and "rejected" not in proposal.roles
    return Question("answer", Message("Which column is the answer?"), options) if is_open else None


def _context(proposal: Proposal) -> Question | None:
    """Only where a column of text is left over."""
    options = _column_options(proposal, "context", ("prompt", "answer", "system", "completion"), True)
    if "prompt" not in proposal.roles or Column.of(proposal.roles["prompt"], proposal.source.sample).is_chat:
        return None
    unused = [Column.of(name, proposal.source.sample) for name in proposal.answers.examples.unused_columns]
    is_open = "context" in proposal.roles or any(column.is_prose for column in unused)
    return Question("context", Message("Which other column should the model read?"), options) if is_open else None


def _method(proposal: Proposal) -> Question | None:
    names = [name for name in METHOD_SUMMARIES if proposal.fits(METHODS[name].model_construct(name=name))]
    names = [name for name in names if METHODS[name].needs.rewards or not proposal.sft_first]
    options: dict[str, str] = {name: METHOD_SUMMARIES[name] for name in [proposal.method.name, *names]}
    return Question("method", Message("Which method?"), options)


def _instruction(proposal: Proposal) -> Question | None:
    asked, options = Message("What should the model be told?"), {proposal.instruction: "", "": ""}
    return Question("instruction", asked, options, Message("an instruction")) if proposal.takes_instruction else None


def _models(key: str, title: Message, task: Message, first: str) -> Question:
    machine = models.this_machine()
    options: dict[str, str] = {name: each.describe(machine) for name, each in models.models_for(task, machine).items()}
    return Question(key, title, {first: ""} | options, Message("a hub id or a folder"))


def model_question(proposal: Proposal) -> Question:
    return _models("model", Message("Which model?"), proposal.task, proposal.model)


def _teacher(proposal: Proposal) -> Question | None:
    if "teacher_model" not in type(proposal.method).model_fields:
        return None
    return _models("teacher", Message("Which teacher?"), models.TEXT, proposal.second_model("teacher"))


def _reward(proposal: Proposal) -> Question | None:
    method = proposal.method
    if not (method.needs.rewards or (method.needs.rows is RowKind.RESPONSES and proposal.answers.texts)):
        return None
    names = [proposal.reward, *proposal.answers.rewards, *([] if method.needs.rewards else [""])]
    options: dict[str, str] = {name: REWARDS.get(name, "") for name in names}
    return Question("reward", Message("Which reward?"), options, Message("your own, as file.py:function"))


def _rubric(proposal: Proposal) -> Question | None:
    asked, other = Message("What should the judge be asked?"), Message("a question to which yes is the good answer")
    return Question("rubric", asked, {proposal.rubric: ""}, other) if proposal.reward == JUDGE else None


def _judge(proposal: Proposal) -> Question | None:
    if proposal.reward != JUDGE:
        return None
    return _models(JUDGE, Message("Which judge?"), models.TEXT, proposal.second_model(JUDGE))


_QUESTIONS: dict[str, Callable[[Proposal], Question | None]] = {
    "prompt": _prompt,
    "answer": _answer,
    "context": _context,
    "method": _method,
    "instruction": _instruction,
    "model": model_question,
    "teacher": _teacher,
    "reward": _reward,
    "rubric": _rubric,
    JUDGE: _judge,
}
