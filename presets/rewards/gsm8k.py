import re


def result_line(response: str, ground_truth: str) -> float:
    """1 if the response ends with `#### NUMBER`."""
    return float(bool(re.search(r"#### *-?\$?[\d,.]+\s*$", response)))
