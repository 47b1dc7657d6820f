def closeness(response: str, ground_truth: str) -> float:
    """1 for the right sum, falling to 0 at ten away."""
    if not response.isdigit():
        return 0.0
    error = int(ground_truth) - int(response)
    return max(0.0, 1 - error / 10)
