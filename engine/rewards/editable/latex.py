from tiller import cer_reward, exact_match_reward

STRUCTURES = ("{", r"\frac", r"\sum", r"\int")


def latex(response: str, ground_truth: str) -> float:
    """Mostly character accuracy, with a bonus for an exact match and for each structure that both have."""
    if not isinstance(ground_truth, str):
        raise ValueError('a row has no text as its answer. Name that column under [data.columns]: answer = "…"')
    shared = sum(mark in response and mark in ground_truth for mark in STRUCTURES)
    accuracy = cer_reward(response, ground_truth)
    is_exact = exact_match_reward(response, ground_truth, case_sensitive=True)
    return min(1.0, 0.8 * accuracy + 0.15 * is_exact + 0.05 * shared)
