"""What Tiller would choose for a source, given what the user has chosen so far."""

from dataclasses import dataclass, field
from functools import cached_property

from engine.core.errors import InputError, Message, nearest
from engine.data.examples import Examples
from engine.methods.base import Method, RowKind
from engine.methods.catalogue import METHODS
from engine.settings.judge import JUDGE
from engine.settings.keys import Changes
from sessions.new import models
from sessions.new.answers import Answers
from sessions.new.columns import Column, holds_verdicts, is_plain_text, propose_roles
from sessions.new.reading import Source

COLUMN_ROLES = ("prompt", "answer", "context")
# For rows of each kind, unless the user chooses another.
_USUAL_METHODS = {RowKind.PROMPTS: "grpo", RowKind.RESPONSES: "sft", RowKind.PAIRS: "dpo", RowKind.LABELS: "kto"}
_RUBRIC = "Is the reply a correct, clear and helpful response to the request?"
_RUBRIC_WITH_ANSWER = "Does the reply say the same as the reference answer?"


@dataclass(frozen=True)
class Proposal:
    """`chosen` holds the user's choices, by the names of the flags of `tiller new`. An empty one means none."""

    source: Source
    chosen: dict[str, str] = field(default_factory=dict)
    sft_first: bool = False

    @cached_property
    def roles(self) -> dict[str, str]:
        """The column of each role, however it came by it."""
        return {role: column for role, column in self.source.roles(self._columns).items() if column}

    @property
    def data(self) -> Changes:
        """How the method reads the rows."""
        return self._columns_for(self.method) | ({"data.instruction": self.instruction} if self.instruction else {})

    @cached_property
    def examples(self) -> Examples:
        return self._read(self.data, self.method)

    @cached_property
    def answers(self) -> Answers:
        """Pairs and plain text may have no prompts of their own, and then have no answers either."""
        has_prompts = self.roles.keys() & {"prompt", "image"}
        examples = self.source.read(self._columns, None) if has_prompts else self._read(self._columns, self.method)
        return Answers(examples, self.source.sample_of(examples))

    @cached_property
    def method(self) -> Method:
        name = self.chosen.get("method") or _USUAL_METHODS[self._kind_of_rows()]
        if name not in (known := [each for each in METHODS if METHODS[each].needs.model]):
            raise InputError(f"No method '{name}' trains on data. The nearest is {nearest(name, known)}.")
        return METHODS[name].model_construct(name=name)

    def fits(self, method: Method) -> bool:
        try:
            self._read(self._columns_for(method), method)
        except InputError:
            return False
        return True

    @property
    def takes_instruction(self) -> bool:
        """A conversation has its own, and plain text has no prompt."""
        is_chat = Column.of(self.roles.get("prompt", ""), self.source.sample).is_chat
        is_asked = "prompt" in self.roles and not is_chat and "data.columns.text" not in self._columns_for(self.method)
        return is_asked or "image" in self.roles

    @property
    def instruction(self) -> str:
        if "instruction" in self.chosen:
            return self.chosen["instruction"]
        is_told = self.roles.get("prompt", "").lower() in ("prompt", "instruction")
        return self.answers.instruction if self.takes_instruction and not is_told else ""

    @property
    def reward(self) -> str:
        """One that only scores the held-out rows is not worth a judge's time."""
        if "reward" in self.chosen:
            return self.chosen["reward"]
        if self.method.needs.rewards:
            return self.answers.reward
        is_scored = self.method.needs.rows is RowKind.RESPONSES and self.answers.reward != JUDGE
        return self.answers.reward if is_scored else ""

    @property
    def rubric(self) -> str:
        return self.chosen.get("rubric") or (_RUBRIC_WITH_ANSWER if self.answers.texts else _RUBRIC)

    @property
    def task(self) -> Message:
        if self.answers.examples.has_images:
            return models.OCR if self.answers.reward in ("cer", "latex") else models.IMAGES
        return models.CODE if self.answers.reward == "unit_tests" else models.TEXT

    @property
    def model(self) -> str:
        return self.chosen.get("model") or next(iter(models.models_for(self.task, models.this_machine())))

    def second_model(self, key: str) -> str:
        """A judge or a teacher: the largest known model that is here and fits, or else the one that trains."""
        machine, own = models.this_machine(), models.model_named(self.model)
        if self.chosen.get(key) or not own:
            return self.chosen.get(key) or self.model
        others = {
            name: model.size
            for name, model in models.models_for(models.TEXT, machine).items()
            if name in models.KNOWN_MODELS and model.is_here and model.fits(machine)
            # A teacher must have its student's vocabulary.
            if key == JUDGE or (self.model in models.KNOWN_MODELS and model.architecture == own.architecture)
        }
        sizes = ({} if own.reads_images else {self.model: own.size}) | others
        return max(sizes, key=sizes.__getitem__, default=next(iter(models.models_for(models.TEXT, machine))))

    @cached_property
    def _columns(self) -> Changes:
        """What `[data.columns]` has to say."""
        given = {role: self.chosen[role] for role in COLUMN_ROLES if role in self.chosen}
        if self.source.tasks and given:
            raise InputError(f"--{next(iter(given))}: a task brings its own prompts and answers. Leave it out.")
        if self.source.tasks:
            return {}
        named = {role: column for role, column in given.items() if column}
        if len(set(named.values())) < len(named):
            raise InputError(Message("A column cannot have two roles. Choose another."))
        changes: Changes = {f"data.columns.{role}": column for role, column in named.items()}
        known = self.source.roles(changes)
        if ignored := [column for role in given.keys() - named.keys() if (column := known[role])]:
            known = self.source.roles(changes := changes | {"data.columns.ignore": sorted(ignored)})
        names = [name for name in self.source.columns if name not in ignored]
        proposed = propose_roles(names, self.source.sample, known, given)
        return {f"data.columns.{role}": column for role, column in proposed.items()} | changes

    def _columns_for(self, method: Method) -> Changes:
        if method.needs.rows is RowKind.RESPONSES and self._has_only_texts:
            return {"data.columns.text": self.roles["prompt"]}
        return self._columns

    @property
    def _has_only_texts(self) -> bool:
        """They are then either prompts, or plain text to learn."""
        is_text = "data.columns.prompt" in self._columns and not self.chosen.get("instruction")
        return is_text and self.roles.keys() == {"prompt"} and not self.answers.texts

    def _kind_of_rows(self) -> RowKind:
        roles, sample = self.roles, self.source.sample
        if not roles.keys() & {"prompt", "image", "chosen"}:
            raise InputError(
                f"{self.source.name}: none of the columns {', '.join(self.source.columns)} holds a prompt. "
                "Choose the one that does."
            )
        if "rejected" in roles:
            return RowKind.PAIRS
        prompt, label = (Column.of(roles.get(role, ""), sample) for role in ("prompt", "label"))
        is_answered = roles.get("answer") != label.name or prompt.has_replies
        if holds_verdicts(label) and is_answered and "answer" not in self.chosen:
            return RowKind.LABELS
        if self.sft_first or self.chosen.get("reward") or self.chosen.get("rubric") or self.answers.reward != JUDGE:
            return RowKind.PROMPTS
        is_text = self._has_only_texts and "prompt" not in self.chosen and is_plain_text(prompt)
        # A judge that runs in MLX cannot see images.
        is_imitated = prompt.has_replies or ("image" in roles and "answer" in roles)
        return RowKind.RESPONSES if is_text or is_imitated else RowKind.PROMPTS

    def _read(self, changes: Changes, method: Method) -> Examples:
        examples = self.source.read(changes, method)
        if examples.has_images and not method.needs.images:
            raise InputError(f"{self.source.name} has images, which {method.name} does not take.")
        return examples
