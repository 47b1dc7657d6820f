"""How much work fits at once. It follows from the settings, the model and the device, never from free memory."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from engine.host.device import memory_limit_bytes, useful_pass_bytes
from engine.models.memory.costs import Costs, PassSize, TowerSize
from engine.settings import Settings
from engine.tokens.prompt import Prompt

# Of the memory beyond the weights. The rest is for the optimiser, the estimate's error and other programs.
_SHARE_OF_ROOM = 1 / 3
_LEAST_ROOM = 200e6
# A chunk's logits, in float32, and how many arrays of that size are alive at once.
_MOST_CHUNK_BYTES, _CHUNK_SHARE, CHUNK_COPIES = 256e6, 1 / 32, 4
_LEAST_CHUNK_TOKENS = 32


@dataclass(frozen=True)
class Budget:
    costs: Costs
    settings: Settings
    prompts_per_pass: int | None
    tower_size: Callable[[Prompt], TowerSize]
    shares_prompts: bool
    packs_rows: bool
    least_shared_bytes: float = field(default=math.inf, kw_only=True)
    is_lean: bool = field(default=False, kw_only=True)
    has_cpu_math: bool = field(default=False, kw_only=True)

    @property
    def room(self) -> float:
        """For one pass, or one batch of decoding."""
        if chosen := self.settings.train.memory_budget_mb:
            return chosen * 1e6
        return max(_LEAST_ROOM, _SHARE_OF_ROOM * (memory_limit_bytes() - self.costs.weights))

    @property
    def chunk_tokens(self) -> int:
        chunk_bytes = min(_MOST_CHUNK_BYTES, _CHUNK_SHARE * self._aim)
        return max(_LEAST_CHUNK_TOKENS, int(chunk_bytes / (4 * self.costs.vocabulary)))

    def pass_tokens(self, length: int) -> int:
        """How many to put in a backward pass, if the longest sequence has that length."""
        most = self.settings.train.micro_batch_tokens
        if self.settings.train.gradient_checkpointing or not length:
            return most
        return max(1, min(most, int(self._aim * length / self._language_bytes(PassSize(0, 0, 1, length)))))

    def pass_bytes(self, size: PassSize, is_checkpointed: bool = False) -> float:
        """Checkpointed, the tower's layer in hand and the language model's are not in memory together."""
        language = self._language_bytes(size, is_checkpointed)
        tower = (
            self.costs.tower_bytes(size.tower, is_checkpointed, self.has_cpu_math) if self.settings.lora.vision else 0
        )
        return max(language, tower) if is_checkpointed else language + tower

    def needs_checkpointing(self, size: PassSize) -> bool:
        train = self.settings.train
        if train.gradient_checkpointing is not None:
            return train.gradient_checkpointing
        return size.tokens > train.micro_batch_tokens or self.pass_bytes(size) > self.room

    def is_worth_shared_cache(self, copies: int, prompt_length: int, own_length: int) -> bool:
        """`copies` is how many of the prompts it would save. In half precision, a row's own keys then grow wider.

        Where it is not known to be quicker, it is taken only if the copies alone would not fit.
        """
        tokens = copies * (prompt_length - own_length / 2 if self.costs.number < 4 else prompt_length)
        saved = tokens * self.costs.cache_per_token
        return saved / max(1, self.costs.attention_layers) > self.least_shared_bytes or 2 * saved > self.room

    def decoding_row_bytes(self, length: float) -> float:
        # A cache is copied when it grows or loses rows.
        cached = self.costs.cache_per_token * length + self.costs.state_per_row
        return 2 * cached + CHUNK_COPIES * 4 * self.costs.vocabulary

    def decoding_rows(self, length: float) -> int:
        return max(1, int(self.room / self.decoding_row_bytes(length)))

    def _language_bytes(self, size: PassSize, is_checkpointed: bool = False) -> float:
        """Adapters with dropout keep the library's arithmetic."""
        costs, is_lean = self.costs, self.is_lean and not self.settings.lora.dropout
        per_token = costs.per_token - costs.spared_per_token * is_lean
        return replace(costs, per_token=per_token).language_bytes(size, is_checkpointed)

    @property
    def _aim(self) -> float:
        useful = useful_pass_bytes(self.costs.weights, self.packs_rows)
        return self.room if self.settings.train.memory_budget_mb else min(self.room, useful)
