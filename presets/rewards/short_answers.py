import re


def words(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower())


def correct(response: str, ground_truth: str) -> float:
    """1 if the answer is one of the response's words."""
    return float(ground_truth.lower() in words(response))


def brief(response: str, ground_truth: str) -> float:
    """1 for one word, 0 for none or for eleven and more."""
    count = len(words(response))
    return max(0.0, 1 - (count - 1) / 10) if count else 0.0
