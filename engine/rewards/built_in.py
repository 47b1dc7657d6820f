"""The built-in rewards. Each is `f(response, ground_truth) -> float` in 0..1, but for the penalty on length."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import regex
from rapidfuzz.distance import Levenshtein

from engine.core.records import Group, RawPrompt, as_turns
from engine.data.rows.messages import text_of
from engine.rewards.choice import choice_reward
from engine.rewards.final_answer import final_answer
from engine.rewards.json_match import json_match_reward
from engine.settings import RewardSettings


def exact_match_reward(response: str, ground_truth: str, case_sensitive: bool = False) -> float:
    """1 if the two are equal once trimmed and, unless `case_sensitive`, lower-cased."""
    if not case_sensitive:
        response, ground_truth = response.lower(), ground_truth.lower()
    return float(response.strip() == ground_truth.strip())


def error_rate(response: Sequence[str], answer: Sequence[str]) -> float:
    """The edit distance over the answer's length, in characters or in words. An empty answer counts as 1 long."""
    return Levenshtein.distance(response, answer) / max(len(answer), 1)


def cer_reward(response: str, ground_truth: str) -> float:
    """`max(0, 1 − CER)`, where CER is the edit distance over the answer's length."""
    return max(0.0, 1 - error_rate(response, ground_truth))


def combined_ocr_reward(response: str, ground_truth: str, case_sensitive: bool = False) -> float:
    """`0.7·cer + 0.3·exact_match`."""
    return 0.7 * cer_reward(response, ground_truth) + 0.3 * exact_match_reward(response, ground_truth, case_sensitive)


def final_number_reward(response: str, ground_truth: str) -> float:
    """1 if both end on the same number, however it is written: `$1,000.00` is `1000`. A formula must match as text."""
    expected = final_answer(ground_truth, is_reference=True)
    if expected is None:
        raise ValueError(f"the answer {ground_truth[-80:]!r} holds no number")
    return float(final_answer(response, is_reference=isinstance(expected, str)) == expected)


def regex_reward(response: str, pattern: str, timeout: float | None = None) -> float:
    """1 if the pattern is found. `.` matches line breaks too."""
    return float(regex.search(pattern, response, regex.DOTALL, timeout=timeout) is not None)


def length_reward(response: str, shortest: int, longest: int) -> float:
    """1 within the range of characters. Outside it, the ratio to the nearer end."""
    length = len(response.strip())
    return length / shortest if length < shortest else longest / max(length, longest)


def soft_overlong_reward(tokens: int, limit: int, ramp: int | None = None) -> float:
    """DAPO's penalty: 0 until `ramp` tokens before the limit, and from there falling to −1 at it."""
    ramp = ramp or max(1, limit // 5)
    return max(-1.0, min(0.0, (limit - ramp - tokens) / ramp))


def built_in_score(reward: RewardSettings, response: str, group: Group) -> float | None:
    if reward.callee == "regex":
        return regex_reward(response, reward.pattern or "", reward.timeout)
    if reward.callee == "length":
        return length_reward(response, *reward.length_range)
    if reward.callee == "json_match":
        return json_match_reward(response, group.answer, reward.json_schema)
    comparisons: dict[str, Callable[[str, str], float]] = {
        "exact_match": partial(exact_match_reward, case_sensitive=bool(reward.case_sensitive)),
        "cer": cer_reward,
        "ocr_combined": partial(combined_ocr_reward, case_sensitive=bool(reward.case_sensitive)),
        "final_number": final_number_reward,
        "choice": partial(choice_reward, labels=reward.labels, question=question_of(group.prompt)),
    }
    return _best_of_answers(comparisons[reward.callee], response, group.answer)


def question_of(prompt: RawPrompt) -> str:
    """The text of its last user message."""
    return next((text_of(turn["content"]) for turn in reversed(as_turns(prompt)) if turn["role"] == "user"), "")


def _best_of_answers(compare: Callable[[str, str], float], response: str, answer: Any) -> float | None:
    """A list holds alternative answers. Without an answer the reward does not apply."""
    if isinstance(answer, dict):
        raise TypeError("the answer is an object, where text is needed")
    answers = answer if isinstance(answer, list) else [answer]
    return max((compare(response, str(each)) for each in answers if each is not None), default=None)
