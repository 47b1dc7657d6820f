"""The built-in rewards. Each is `f(response, ground_truth) -> float` in 0..1."""

from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import partial
from typing import Any

import regex
from rapidfuzz.distance import Levenshtein

from engine.settings import RewardSettings

# A minus counts as a sign only where it cannot be a subtraction, and a comma only before three digits.
_NUMBER = regex.compile(
    r"(?P<sign>(?<![\w)])[-−][$€£]?)?"
    r"(?P<digits>(?:[0-9]{1,3}(?:,[0-9]{3})+(?![0-9])|[0-9]{1,1000})(?:\.[0-9]{1,1000})?|(?<![\w.])\.[0-9]{1,1000})"
    r"(?:/(?P<divisor>[1-9][0-9]{0,99})(?![.,]?[0-9]))?"
)
_RESULT_MARK = regex.compile(r"####|\\boxed\{|<answer>")
_LATEX_FRACTION = regex.compile(r"\\[dt]?frac\{([0-9]+)\}\{([0-9]+)\}")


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


def final_number(text: str) -> Fraction | None:
    """The number on the line of the last `####`, `\\boxed{` or `<answer>`; failing that, the last number."""
    text = _LATEX_FRACTION.sub(r"\1/\2", text).replace("{,}", ",").replace("\\$", "$")
    marks = list(_RESULT_MARK.finditer(text))
    found = _NUMBER.search(text[marks[-1].end() :].lstrip().split("\n")[0]) if marks else None
    if found and marks[-1][0] == "####" and _is_heading(text[marks[-1].end() :]):
        found = None
    found = found or next(reversed(list(_NUMBER.finditer(text))), None)
    if found is None:
        return None
    value = Fraction(found["digits"].replace(",", "")) / int(found["divisor"] or 1)
    return -value if found["sign"] else value


def _is_heading(after_hashes: str) -> bool:
    """Markdown's `#### Step 2`, with the working still to come, is not GSM8K's `#### 72`."""
    line, _, rest = after_hashes.strip().partition("\n")
    return bool(regex.search(r"\p{L}", line) and _NUMBER.search(rest))


def final_number_reward(response: str, ground_truth: str) -> float:
    """1 if both end on the same number, however it is written: `$1,000.00` is `1000`."""
    expected = final_number(ground_truth)
    if expected is None:
        raise ValueError(f"the answer {ground_truth[-80:]!r} holds no number")
    return float(final_number(response) == expected)


def regex_reward(response: str, pattern: str, timeout: float | None = None) -> float:
    """1 if the pattern is found. `.` matches line breaks too."""
    return float(regex.search(pattern, response, regex.DOTALL, timeout=timeout) is not None)


def length_reward(response: str, shortest: int, longest: int) -> float:
    """1 within the range of characters. Outside it, the ratio to the nearer end."""
    length = len(response.strip())
    return length / shortest if length < shortest else longest / max(length, longest)


def built_in(reward: RewardSettings) -> Callable[[str, Any], float | None]:
    if reward.callee == "regex":
        return lambda response, _: regex_reward(response, reward.pattern or "", reward.timeout)
    if reward.callee == "length":
        return lambda response, _: length_reward(response, *reward.length_range)
    comparisons: dict[str, Callable[[str, str], float]] = {
        "exact_match": partial(exact_match_reward, case_sensitive=bool(reward.case_sensitive)),
        "cer": cer_reward,
        "ocr_combined": partial(combined_ocr_reward, case_sensitive=bool(reward.case_sensitive)),
        "final_number": final_number_reward,
    }
    return partial(_best_of_answers, comparisons[reward.callee])


def _best_of_answers(compare: Callable[[str, str], float], response: str, answer: Any) -> float | None:
    """A list holds alternative answers. Without an answer the reward does not apply."""
    if isinstance(answer, dict):
        raise TypeError("the answer is an object, where text is needed")
    answers = answer if isinstance(answer, list) else [answer]
    return max((compare(response, str(each)) for each in answers if each is not None), default=None)
