"""The model whose log-probabilities the policy's are measured against."""

import mlx.core as mx

from engine.core.control import Control
from engine.models.policy import Policy
from engine.policies.frozen import load_frozen


class Reference:
    """`method.ref_model`, or else the policy with the weights it started from, which under LoRA is no second copy."""

    def __init__(self, policy: Policy, with_images: bool, control: Control) -> None:
        self._policy, self._other = policy, None
        if getattr(policy.settings.method, "ref_model", None):
            self._other = load_frozen(policy.settings, "ref_model", policy, with_images, control)

    def logprobs(self, prompts: list[list[int]], completions: list[list[int]], temperature: float) -> mx.array:
        if self._other:
            logprobs_BT = self._other.logprobs(prompts, completions, temperature)
        else:
            with self._policy.as_reference():
                logprobs_BT = self._policy.logprobs(prompts, completions, temperature)
        mx.eval(logprobs_BT)
        return logprobs_BT
