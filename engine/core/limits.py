"""The largest inputs that are read. Each is far above what a run has a use for."""

from typing import Any

MOST_ROW_CHARACTERS = 64_000_000
MOST_NESTING = 100
MOST_IMAGE_PIXELS = 250_000_000
MOST_TOML_BYTES = 4_000_000
MOST_PATTERN_LENGTH = 200_000
MOST_COMPLETIONS_PER_STEP = 1 << 18
# For model-written code, unless its reward says otherwise.
CODE_SECONDS, MOST_CODE_SECONDS = 3.0, 3600
# float32 has to hold its square.
LARGEST_SCORE = 1e18
LARGEST_SETTINGS = {
    "lora.rank": 4096,
    "train.batch_size": 1 << 16,
    "train.eval_samples": 4096,
    "method.num_generations": 4096,
    "method.max_completion_length": 1 << 20,
    "method.num_environments": 1 << 14,
    "method.rollout_length": 1 << 14,
    "method.replay_batch": 1 << 14,
    "method.replay_size": 1 << 20,
    "method.eval_episodes": 1 << 14,
}

ROW_TOO_LARGE = f"this row is longer than the limit of {MOST_ROW_CHARACTERS // 10**6} million characters"


def check_nesting(row: dict[str, Any]) -> None:
    for name, value in row.items():
        if not isinstance(value, dict | list):
            continue
        level, depth = [value], 0
        while level := [each for each in level if isinstance(each, dict | list)]:
            if (depth := depth + 1) > MOST_NESTING:
                raise ValueError(f"its column '{name}' is nested deeper than the limit of {MOST_NESTING} levels")
            level = [inner for each in level for inner in (each.values() if isinstance(each, dict) else each)]
