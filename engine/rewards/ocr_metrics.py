"""How far transcriptions are from their answers."""

from collections.abc import Iterable
from statistics import fmean
from typing import Any

from engine.rewards.built_in import error_rate, exact_match_reward


def compute_ocr_metrics(
    predictions: Iterable[str], references: Iterable[str], case_sensitive: bool = False
) -> dict[str, float]:
    """`cer`, `wer` and `exact_match`, each a mean over samples. `case_sensitive` bears on the last only."""
    if isinstance(predictions, str) or isinstance(references, str):
        raise TypeError("Give lists of texts: compute_ocr_metrics([prediction], [reference]).")
    predictions, references = list(predictions), list(references)
    if len(predictions) != len(references) or not predictions:
        raise ValueError(
            f"Give one reference per prediction, and at least one: got {len(predictions)} and {len(references)}."
        )
    pairs = list(zip(predictions, references, strict=True))
    return {
        "cer": fmean(error_rate(text, answer) for text, answer in pairs),
        "wer": fmean(error_rate(text.split(), answer.split()) for text, answer in pairs),
        "exact_match": fmean(exact_match_reward(text, answer, case_sensitive) for text, answer in pairs),
    }


def closest_answer(completion: str, answer: Any) -> str | None:
    """A list holds alternatives. None if the row has no text to compare with."""
    alternatives = answer if isinstance(answer, list) else [answer]
    texts = [str(each) for each in alternatives if isinstance(each, str | int | float)]
    return min(texts, key=lambda text: error_rate(completion, text), default=None)
