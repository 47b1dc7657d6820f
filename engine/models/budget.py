"""How much work fits at once. It follows from the settings, the model and the device, never from free memory."""

from dataclasses import dataclass
from typing import Any

from mlx import nn

from engine.device import memory_limit_bytes, useful_pass_bytes
from engine.settings import Settings

LANGUAGE = "language_model"
# What a backward pass keeps for each token, as a multiple of its linear layers' widths, and of its attention scores.
_KEPT_PER_WIDTH, _KEPT_PER_SCORE = 1.5, 1.5
_EXPERTS_PER_TOKEN = 8
# Of the memory beyond the weights. The rest is for the optimiser, the estimate's error and other programs.
_SHARE_OF_ROOM = 1 / 3
_LEAST_ROOM = 200e6
# A chunk's logits, in float32, and how many arrays of that size are alive at once.
_MOST_CHUNK_BYTES, _CHUNK_SHARE, CHUNK_COPIES = 256e6, 1 / 32, 4
_LEAST_CHUNK_TOKENS = 32


@dataclass(frozen=True)
class Costs:
    """In bytes."""

    weights: float
    per_token: float
    # Of a token and one that it attends to.
    per_pair: float
    per_patch: float
    cache_per_token: float
    vocabulary: int

    @classmethod
    def of(cls, network: nn.Module, config: dict[str, Any], weights: float, size: float, vocabulary: int) -> "Costs":
        """`size` is that of one number."""
        layers, text = network.get(LANGUAGE, network).layers, config | (config.get("text_config") or {})
        hidden = text.get("hidden_size") or text.get("n_embd") or 2048
        heads = text.get("num_attention_heads") or text.get("n_head") or 16
        cached = 2 * (text.get("num_key_value_heads") or heads) * (text.get("head_dim") or hidden // heads)
        return cls(
            weights,
            per_token=_KEPT_PER_WIDTH * size * sum(map(sum, linear_shapes(*layers))),
            per_pair=_KEPT_PER_SCORE * size * len(layers) * heads,
            per_patch=2 * _KEPT_PER_WIDTH * size * sum(map(sum, linear_shapes(*vision_side(network)))),
            cache_per_token=size * len(layers) * cached,
            vocabulary=vocabulary,
        )


@dataclass(frozen=True)
class Budget:
    costs: Costs
    settings: Settings

    @property
    def room(self) -> float:
        """For one pass, or one batch of decoding."""
        chosen = self.settings.train.memory_budget_mb
        return (
            chosen * 1e6 if chosen else max(_LEAST_ROOM, _SHARE_OF_ROOM * (memory_limit_bytes() - self.costs.weights))
        )

    @property
    def chunk_tokens(self) -> int:
        chunk_bytes = min(_MOST_CHUNK_BYTES, _CHUNK_SHARE * self._aim)
        return max(_LEAST_CHUNK_TOKENS, int(chunk_bytes / (4 * self.costs.vocabulary)))

    def pass_tokens(self, length: int) -> int:
        """How many to put in a backward pass, if the longest sequence has that length."""
        most = self.settings.train.micro_batch_tokens
        if self.settings.train.gradient_checkpointing:
            return most
        return max(1, min(most, int(self._aim / self.pass_bytes(1, length))))

    def pass_bytes(self, tokens: int, length: int, patches: int = 0) -> float:
        costs = self.costs
        of_tower = costs.per_patch * patches * self.settings.lora.vision
        return tokens * (costs.per_token + costs.per_pair * length) + of_tower

    def needs_checkpointing(self, tokens: int, length: int, patches: int = 0) -> bool:
        train = self.settings.train
        if train.gradient_checkpointing is not None:
            return train.gradient_checkpointing
        return tokens > train.micro_batch_tokens or self.pass_bytes(tokens, length, patches) > self.room

    def decoding_rows(self, length: int) -> int:
        # A cache is copied when it grows or loses rows.
        per_row = 2 * self.costs.cache_per_token * length + CHUNK_COPIES * 4 * self.costs.vocabulary
        return max(1, int(self.room / per_row))

    @property
    def _aim(self) -> float:
        return (
            self.room if self.settings.train.memory_budget_mb else min(self.room, useful_pass_bytes(self.costs.weights))
        )


def vision_side(network: nn.Module) -> list[nn.Module]:
    others = [module for name, module in network.items() if isinstance(module, nn.Module) and name != LANGUAGE]
    return others if LANGUAGE in network else []


def linear_shapes(*modules: nn.Module) -> list[tuple[int, int]]:
    """Outputs and inputs, unpacked. A layer of experts counts as those that a token goes through."""
    shapes = []
    for each in (each for module in modules for each in module.modules()):
        if "Linear" in type(each).__name__ and "weight" in each:
            *experts, outputs, inputs = each["weight"].shape
            shapes += [(outputs, inputs * 32 // getattr(each, "bits", 32))] * min([*experts, 1][0], _EXPERTS_PER_TOKEN)
    return shapes
