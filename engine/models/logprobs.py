"""Log-probabilities of given completions. Axis letters: B completions, T tokens, V vocabulary."""

import mlx.core as mx
from mlx import nn

from engine.models.shared_prompt import padded, shared_prompt_cache

# Some recurrent layers switch to a kernel with no gradient when they are given a single token.
LEAST_WIDTH = 2


def shared_prompt_logprobs(
    network: nn.Module, prompts: list[list[int]], completions: list[list[int]], temperature: float
) -> mx.array:
    """(B, T), for an equal number of consecutive completions per prompt. Padding holds no meaning."""
    copies = len(completions) // len(prompts)
    targets_BT = padded(completions, LEAST_WIDTH)
    cache = shared_prompt_cache(network, prompts, copies, room=targets_BT.shape[1])
    last_B1 = mx.repeat(mx.array([prompt[-1:] for prompt in prompts]), copies, axis=0)
    logits_BTV = network(mx.concatenate([last_B1, targets_BT[:, :-1]], axis=1), cache=cache)
    return token_logprobs(logits_BTV, targets_BT, temperature)


def plain_logprobs(
    network: nn.Module, prompts: list[list[int]], completions: list[list[int]], temperature: float
) -> mx.array:
    """The same from whole sequences, with no cache. Every architecture can do this."""
    copies = len(completions) // len(prompts)
    targets_BT = padded(completions, LEAST_WIDTH)
    width = targets_BT.shape[1]
    rows = []
    for index, prompt in enumerate(prompts):
        targets = targets_BT[index * copies : (index + 1) * copies]
        inputs = mx.concatenate([mx.array([prompt] * copies), targets[:, :-1]], axis=1)
        rows.append(token_logprobs(network(inputs)[:, -width:], targets, temperature))
    return mx.concatenate(rows)


def token_logprobs(logits_BTV: mx.array, targets_BT: mx.array, temperature: float) -> mx.array:
    logits_BTV = logits_BTV.astype(mx.float32) / temperature
    chosen_BT = mx.take_along_axis(logits_BTV, targets_BT[..., None], axis=-1)[..., 0]
    return chosen_BT - mx.logsumexp(logits_BTV, axis=-1)
