"""How a step's completions are decoded: what they share, and how many at once. It never depends on free memory."""

from typing import NamedTuple

from engine.models.passes.decoding import Sharing
from engine.models.policy import Policy
from engine.tokens.prompt import Prompt

# A shorter prompt is not worth a cache of its own.
_LEAST_SHARED_TOKENS = 16


class Wave(NamedTuple):
    """Prompts that are read together, with how many completions of each."""

    prompts: list[Prompt]
    copies: int

    @property
    def rows(self) -> int:
        return len(self.prompts) * self.copies


def plan_decoding(policy: Policy, prompts: list[Prompt], copies: int, limit: int) -> tuple[Sharing, int]:
    """With the most rows that fit in a batch."""
    budget, backend, shortest, longest = policy.budget, policy.backend, min(map(len, prompts)), max(map(len, prompts))
    one_copy = (
        shortest >= _LEAST_SHARED_TOKENS
        and budget.is_worth_one_copy(len(prompts) * (copies - 1), shortest, limit)
        and not backend.why_decoding_copies_prompts
    )
    length: float = longest + limit
    if one_copy:
        # Its keys are float32, and the sampler's reading of a prompt is kept for the gradient.
        widened = (1 + 4 / budget.costs.number) / 2
        length = min(length, widened * (limit + 2 * longest / min(copies, budget.decoding_rows(length))))
    return Sharing(backend.stem_of(prompts), one_copy), budget.decoding_rows(length)


def waves(prompts: list[Prompt], copies: int, most_rows: int) -> list[Wave]:
    """A group that is too large is divided."""
    if at_once := most_rows // copies:
        return [Wave(prompts[start : start + at_once], copies) for start in range(0, len(prompts), at_once)]
    return [
        Wave([prompt], min(most_rows, copies - start)) for prompt in prompts for start in range(0, copies, most_rows)
    ]


def refills(prompts: list[Prompt], copies: int, most_rows: int) -> list[Wave]:
    """Smaller waves, each of which joins the batch once it has room. A divided group's each read its prompt again."""
    return waves(prompts, copies, max(most_rows // 2, copies) if copies <= most_rows else max(1, most_rows * 3 // 4))
