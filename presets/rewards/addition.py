def near_miss(response: str, ground_truth: str) -> float:
    """1 for the right sum, falling to 0 at ten away."""
    if not response.isdigit():
        return 0.0
    error = abs(int(response) - int(ground_truth))
    return max(0.0, 1 - error / 10)
