"""What the base model says to general prompts. It is `model.name`, without even the adapter that a run starts from."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten

from engine.core.control import Control, Unshown
from engine.data.fingerprints import folder_fingerprints
from engine.general.asking import Asker, Reply
from engine.general.cache import cached, digest
from engine.general.drift import KEPT_TOKENS, as_sequence, likeliest
from engine.host.device import device_name
from engine.models.load import load_policy
from engine.models.policy import Policy, Weights
from engine.tokens.prompt import Prompt
from engine.tokens.sequences import TokenSequence


class Base:
    """A lot of prompts is cached whole, since rounding depends on what else is in a batch."""

    def __init__(self, policy: Policy) -> None:
        self.policy, self.asker = policy, Asker(policy)
        self._files, self._known = folder_fingerprints(policy.folder), dict[str, Any]()
        self._loaded: Policy | None = None

    def replies(self, prompts: list[Prompt], limit: int, control: Control, thinking_limit: int = 0) -> list[Reply]:
        def write(model: Policy) -> object:
            return self.asker.write(model, prompts, limit, control.poll, thinking_limit)

        key = ["replies", [each.token_ids for each in prompts], limit, thinking_limit]
        return [Reply(*each) for each in self._cached(key, write, control)]

    def sequences(self, prompts: list[Prompt], replies: list[Reply], control: Control) -> list[TokenSequence]:
        """To measure the drift on."""
        sequences = [as_sequence(prompt, reply.token_ids) for prompt, reply in zip(prompts, replies, strict=True)]
        passes = self.policy.fast_paths.packing, self.policy.settings.method.scores_samples
        key = ["likeliest", [[each.prompt.token_ids, each.reply] for each in sequences], KEPT_TOKENS, passes]
        found = self._cached(key, lambda model: likeliest(model, sequences, control), control)
        return [replace(each, fixed=fixed) for each, fixed in zip(sequences, found, strict=True)]

    def is_the_policy(self) -> bool:
        """As it is before its first update."""
        halves = self._second_halves()
        return bool(halves) and not mx.stack([each.any() for each in halves.values()]).any().item()

    def release(self) -> None:
        """Frees the second copy of the weights, if it took one."""
        self._loaded = None

    def _cached(self, key: list[Any], compute: Callable[[Policy], object], control: Control) -> Any:
        def with_base() -> object:
            with self._model(control) as model:
                return compute(model)

        policy, train = self.policy, self.policy.settings.train
        model = policy.settings.model.model_dump(include={"type", "dtype", "quantize"})
        key += [self._files, model, bool(policy.settings.lora.rank), policy.backend.library, policy.vocabulary_limit]
        key += [device_name(), vars(replace(policy.fast_paths, packing=False)), policy.budget.least_shared_bytes]
        key += [train.memory_budget_mb, train.micro_batch_tokens, train.gradient_checkpointing]
        if (name := digest(key)) not in self._known:
            self._known[name] = cached(key, with_base)
        return self._known[name]

    @contextmanager
    def _model(self, control: Control) -> Iterator[Policy]:
        """Under a LoRA it is the policy with the adapter at zero, which takes no memory."""
        policy, settings = self.policy, self.policy.settings
        if not (halves := self._second_halves()):
            bare = settings.model_copy(update={"model": settings.model.model_copy(update={"adapter": None})})
            with_images = policy.backend.library != "mlx-lm"
            self._loaded = self._loaded or load_policy(bare, Unshown(control), with_images)
            self._loaded.choose(policy.path_choice)
            self._loaded.vocabulary_limit = policy.vocabulary_limit
            yield self._loaded
            return
        policy.set_weights({name: mx.zeros_like(each) for name, each in halves.items()})
        try:
            yield policy
        finally:
            policy.set_weights(halves)

    def _second_halves(self) -> Weights:
        """Of each adapted layer, if the policy differs from its base by a plain LoRA alone."""
        if self.policy.adapter_config.get("fine_tune_type", "lora") != "lora":
            return {}
        weights = dict(tree_flatten(self.policy.network.parameters()))
        return {name: each for name, each in weights.items() if name.endswith(".lora_b")}
