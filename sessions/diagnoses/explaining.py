"""Why did it learn that? When a behaviour spread, and which reward paid for it. It reads only what is stored."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from statistics import fmean

from engine.core.control import Control
from engine.core.errors import InputError
from engine.core.records import Metrics, Rollout
from engine.methods.metrics import mean_of_known
from sessions.diagnoses.onset import Onset, find_onset
from sessions.diagnoses.phrases import Phrase, grown_phrases
from sessions.formatting.transcripts import in_one_line
from sessions.formatting.wording import number, one_line
from sessions.rollouts.outlines import GroupOutline, RolloutOutline, outline_of
from sessions.rollouts.query_words import parse_query
from sessions.rollouts.search import Matcher, Query
from sessions.store.session import Session

SENTENCES = {
    "none": "No completion matches.",
    "steady": "It matches {share:.0%} of the completions, and never rose by more than chance.",
    "onset": "It took off at step {step}, from {before:.0%} of the completions to {peak:.0%}.",
    "edit": "The last edit before that applied from step {step}: {changes}.",
    "no_edit": "No edit came before that.",
    "payer": "{reward} pays most for it: {difference} above the other completions of the same group.",
    "unpaid": "No reward pays for it.",
    "no_rivals": "No group has completions both with it and without it, so nothing pushes it either way.",
    "example": "The latest example: {example}",
    "no_growth": "No phrase has grown by more than chance.",
}
PAYMENT_HEADINGS = ("reward", "with − without", "× weight", "groups")
PHRASE_HEADINGS = ("phrase", "share", "took off", "paid most by")
_LONGEST_EXAMPLE, _LONGEST_PHRASE = 200, 40

Translate = Callable[[str], str]


@dataclass(frozen=True)
class Payment:
    """What a reward gave the matching completions above their rivals, as it scored and times its weight."""

    reward: str
    difference: float | None
    weighted: float
    groups: int


@dataclass(frozen=True)
class PriorEdit:
    step: int
    changes: str


@dataclass(frozen=True)
class Explanation:
    """`counts` has each step's matching completions and all of them. `payments` has the largest first."""

    counts: dict[int, tuple[int, int]]
    payments: list[Payment]
    onset: Onset | None
    edit: PriorEdit | None
    example: str | None
    phrase: Phrase | None = None

    @property
    def shares(self) -> dict[int, float]:
        return {step: matching / total for step, (matching, total) in self.counts.items()}

    @property
    def payer(self) -> Payment | None:
        return next((payment for payment in self.payments[:1] if payment.weighted > 0), None)

    def to_json(self) -> Metrics:
        return {
            "steps": [
                {"step": step, "share": matching / total, "matching": matching, "completions": total}
                for step, (matching, total) in self.counts.items()
            ],
            "rewards": {payment.reward: payment.difference for payment in self.payments},
            "weighted": {payment.reward: payment.weighted for payment in self.payments},
            "groups": max((payment.groups for payment in self.payments), default=0),
            "took_off": self.onset.step if self.onset else None,
            "edit": vars(self.edit) if self.edit else None,
        }


@dataclass
class _Tally:
    matcher: Matcher
    matching: Counter[int] = field(default_factory=Counter)
    # By reward: the sum of its differences, their sum times its weight, and their count.
    sums: dict[str, list[float]] = field(default_factory=lambda: defaultdict(lambda: [0.0, 0.0, 0]))
    example: RolloutOutline | None = None

    def add(self, group: GroupOutline, weights: dict[str, float]) -> None:
        chosen = set(self.matcher.indices(group))
        self.matching[group.step] += len(chosen)
        self.example = group.rollouts[min(chosen)] if chosen else self.example
        for name, weight in weights.items() if 0 < len(chosen) < len(group.rollouts) else ():
            scores = [rollout.rewards.get(name) for rollout in group.rollouts]
            with_it, without = (
                mean_of_known(score for index, score in enumerate(scores) if (index in chosen) is side)
                for side in (True, False)
            )
            if with_it is not None and without is not None:
                parts = (with_it - without, weight * (with_it - without), 1)
                self.sums[name] = [total + part for total, part in zip(self.sums[name], parts, strict=True)]

    def payment(self, name: str) -> Payment:
        difference, weighted, groups = self.sums[name]
        return Payment(name, difference / groups if groups else None, weighted / max(1, groups), int(groups))


def explain(session: Session, search: str, control: Control, pattern: str = "") -> list[Explanation]:
    """Of the behaviour that the search and the pattern describe. With neither, of each phrase that grew most.

    Text and patterns are looked for in what follows the prompt: a prompt is not the model's behaviour.
    """
    query = parse_query(search)
    if query.held_out or (pattern and query.pattern):
        raise InputError("Give one pattern or search, of the completions that were trained on; or give neither.")
    if not session.settings.method.scores_samples:
        raise InputError(f"{session.name} is a run of {session.settings.method.name}, which rewards no completions.")
    if not session.rollouts.size():
        raise InputError(f"{session.name} has no stored completions yet, so there is nothing to explain.")
    if pattern or search.strip():
        return _explain_each(session, [replace(query, pattern=pattern or query.pattern)], control)
    if not (phrases := grown_phrases(session, control)):
        return []
    explained = _explain_each(session, [Query(pattern=phrase.pattern) for phrase in phrases], control)
    return [replace(each, phrase=phrase) for each, phrase in zip(explained, phrases, strict=True)]


def explanations_as_json(explanations: list[Explanation]) -> Metrics:
    """The fields of the first, and `phrases` if those were looked for."""
    if not explanations:
        return {"steps": [], "rewards": {}, "phrases": []}
    phrases = [
        {"phrase": phrase.text, "pattern": phrase.pattern, "before": phrase.before, "after": phrase.after}
        | {key: value for key, value in each.to_json().items() if key != "steps"}
        for each in explanations
        if (phrase := each.phrase)
    ]
    return explanations[0].to_json() | ({"phrases": phrases} if phrases else {})


def _explain_each(session: Session, queries: list[Query], control: Control) -> list[Explanation]:
    tallies = [_Tally(Matcher(session, replace(query, completion_only=True))) for query in queries]
    totals, step, weights = Counter[int](), None, dict[str, float]()
    for line, _ in session.rollouts.lines_between(*queries[0].steps, poll=control.poll):
        group = outline_of(line, session.rollouts)
        if group.step != step:
            step, weights = group.step, dict(session.revision_at(group.step).settings.reward_weights)
        if weights:  # A fork may begin with the steps of a method that samples nothing.
            totals[group.step] += len(group.rollouts)
            for tally in tallies:
                tally.add(group, weights)
    return [_explanation(session, tally, totals) for tally in tallies]


def _explanation(session: Session, tally: _Tally, totals: Counter[int]) -> Explanation:
    steps = list(totals)
    names = dict.fromkeys(name for each in session.revisions for name in each.settings.reward_names)
    payments = sorted(map(tally.payment, names), key=lambda each: (-each.weighted, -(each.difference or 0)))
    onset = find_onset(steps, [tally.matching[step] for step in steps], list(totals.values()))
    edit = _edit_before(session, round(fmean([onset.step, onset.half_way]))) if onset else None
    if onset and edit and edit.step > onset.step:  # Noise can put the knee a little early.
        onset = replace(onset, step=edit.step)
    counts = {step: (tally.matching[step], totals[step]) for step in steps}
    return Explanation(counts, payments, onset, edit, _as_text(tally.example) if tally.example else None)


def _as_text(example: RolloutOutline) -> str:
    if not example.turns:
        return example.completion
    return in_one_line(Rollout("", [], [], None, turns=example.turns, episode=example.episode))


def _edit_before(session: Session, step: int) -> PriorEdit | None:
    """More steps to train change nothing that is learned."""
    edits = [entry for entry in session.entries if entry["event"] == "edit" and 0 < entry["step"] <= step]
    for last in sorted({entry["step"] for entry in edits}, reverse=True):
        entries = [entry for entry in edits if entry["step"] == last]
        changes = {key: value for entry in entries for key, value in entry["changes"].items() if key != "train.steps"}
        parts = [*dict.fromkeys(name for entry in entries for name in entry["files"])]
        parts += [f"{key} unset" if value is None else f"{key} = {value}" for key, value in changes.items()]
        if parts:
            return PriorEdit(last, ", ".join(parts))
    return None


def describe_explanation(explanation: Explanation, translate: Translate = str) -> list[str]:
    def said(key: str, **values: object) -> str:
        return one_line(translate(SENTENCES[key]).format(**values))

    onset, edit, payer, example = explanation.onset, explanation.edit, explanation.payer, explanation.example
    if example is None:
        return [said("none")]
    matching, total = map(sum, zip(*explanation.counts.values(), strict=True))
    lines = [said("steady", share=matching / total)]
    if onset:
        lines = [said("onset", **vars(onset)), said("edit", **vars(edit)) if edit else said("no_edit")]
    if payer:
        lines.append(said("payer", reward=payer.reward, difference=number(payer.difference, "+.3g")))
    else:
        lines.append(said("unpaid" if any(payment.groups for payment in explanation.payments) else "no_rivals"))
    return [*lines, said("example", example=f"‘{example[:_LONGEST_EXAMPLE]}’")]


def payment_rows(explanation: Explanation, translate: Translate = str) -> list[list[str]]:
    rows = [
        [each.reward, number(each.difference, "+z.3f"), number(each.weighted, "+z.3f"), str(each.groups)]
        for each in explanation.payments
    ]
    return [list(map(translate, PAYMENT_HEADINGS)), *rows]


def phrase_rows(explanations: list[Explanation], translate: Translate = str) -> list[list[str]]:
    rows = [
        [
            phrase_label(each.phrase, translate),
            f"{each.phrase.before:.0%} → {each.phrase.after:.0%}",
            str(each.onset.step) if each.onset else "",
            f"{each.payer.reward} {number(each.payer.difference, '+.3g')}" if each.payer else "",
        ]
        for each in explanations
        if each.phrase
    ]
    return [list(map(translate, PHRASE_HEADINGS)), *rows]


def phrase_label(phrase: Phrase, translate: Translate = str) -> str:
    return translate(phrase.text) if phrase.is_shape else f"‘{one_line(phrase.text[:_LONGEST_PHRASE])}’"
