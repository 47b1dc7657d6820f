"""A prompt's tokens together with the pixels for their image slots."""

from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from engine.models.costs import TowerSize


@dataclass(frozen=True)
class Features:
    """A prompt as the language model takes it, with its images already through the vision tower."""

    embeddings_1TD: mx.array
    # Further arguments of the language model, such as position ids.
    arguments: dict[str, Any]
    # Positions that some models leave on their language model instead of returning them.
    remembered: dict[str, Any]
    # Which embeddings came from the tower. Kept only where the word embeddings train.
    slots_1T1: mx.array | None = None

    @property
    def arrays(self) -> list[mx.array]:
        parts = [self.embeddings_1TD, self.slots_1T1, *self.arguments.values(), *self.remembered.values()]
        flat = [each for part in parts for each in (part if isinstance(part, list | tuple) else [part])]
        return [each for each in flat if isinstance(each, mx.array)]


class PromptWithImages(list[int]):
    """It is its token ids to whatever only counts or batches them. `inputs` is the rest of the processor's output."""

    def __init__(self, token_ids: list[int], inputs: dict[str, Any], digest: str) -> None:
        super().__init__(token_ids)
        self.inputs, self.digest = inputs, digest
        # Those of each frozen tower that has seen it. Held here, they last the step however small a cache is.
        self.features: dict[object, Features] = {}
        self.tower_size: TowerSize | None = None

    def followed_by(self, tokens: list[int]) -> "PromptWithImages":
        """Masks and token types go on as they are at the prompt's last token."""

        def longer(name: str, value: Any) -> Any:
            is_per_token = ("mask" in name or "type_ids" in name) and "pixel" not in name
            if not (is_per_token and isinstance(value, mx.array) and len(self) in value.shape[:2]):
                return value
            axis = min(1, value.ndim - 1)
            last = mx.take(value, mx.array([len(self) - 1] * len(tokens)), axis)
            return mx.concatenate([value, last], axis)

        inputs = {name: longer(name, value) for name, value in self.inputs.items()}
        return PromptWithImages([*self, *tokens], inputs, "")


class PromptBeginning(list[int]):
    """The first tokens of a prompt whose others are trained on. It can only be run whole, for its images' sake."""

    def __init__(self, whole: PromptWithImages, length: int) -> None:
        super().__init__(whole[:length])
        self.whole = whole


def followed_by(prompt: list[int], tokens: list[int]) -> list[int]:
    return prompt.followed_by(tokens) if isinstance(prompt, PromptWithImages) else prompt + tokens
