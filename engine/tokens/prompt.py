"""A prompt as a model takes it."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, eq=False)
class Prompt:
    """Two prompts are the same only if they are one object, so a prompt can be a dictionary's key."""

    token_ids: list[int]
    # A reasoning tag that the template opened for the model. Rewards see it at the start of the completion.
    opened: str = ""
    # The processor's other output for its images, and a digest of the tokens and pixels.
    image_inputs: dict[str, Any] = field(default_factory=dict)
    digest: str = ""
    # What has been worked out from its images, by who did. Held here, that lasts the step however small a cache is.
    cache: dict[object, Any] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.token_ids)
