"""An explanation in words, for the app and the command line."""

from collections.abc import Callable

from sessions.diagnoses.explaining import Explanation
from sessions.diagnoses.phrases import Phrase
from sessions.formatting.wording import number, one_line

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


def describe_explanation(explanation: Explanation, translate: Translate = str) -> list[str]:
    def said(key: str, **values: object) -> str:
        return one_line(translate(SENTENCES[key]).format(**values))

    onset, edit, payer, example = explanation.onset, explanation.edit, explanation.payer, explanation.example
    if example is None:
        return [said("none")]
    matching, total = map(sum, zip(*explanation.counts.values(), strict=True))
    lines = [said("onset", **vars(onset))] if onset else [said("steady", share=matching / total)]
    lines += [said("edit", **vars(edit)) if edit else said("no_edit")] * bool(onset)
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
