"""The reward of the lab's four responses: "00", "01", "10" and "11"."""


def mean_of_bits(response: str, ground_truth: str) -> float:
    # GSPO and GRPO part ways once a response's two tokens are pulled apart. Try: float(response[0])
    return response.count("1") / 2
