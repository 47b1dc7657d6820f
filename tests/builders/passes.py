"""Micro-batches and samples from bare token ids."""

from engine.core.records import Rollout
from engine.methods.base import Sampling
from engine.sampling.decoding import Sample, decode
from engine.tokens.micro_batch import MicroBatch
from engine.tokens.prompt import Prompt
from engine.tokens.sequences import TokenSequence


def as_prompt(prompt):
    return prompt if isinstance(prompt, Prompt) else Prompt(prompt)


def sequences_of(prompt, completions):
    prompt = as_prompt(prompt)
    return [
        TokenSequence.replying(prompt, each, [1.0] * len(each), Rollout("", each, [], "stop")) for each in completions
    ]


def micro_batch(prompts, completions):
    """With an equal number of consecutive completions for each prompt."""
    copies = len(completions) // len(prompts)
    return MicroBatch(
        [sequences_of(prompt, completions[n * copies : (n + 1) * copies]) for n, prompt in enumerate(prompts)]
    )


def sampled(policy, prompts, keys, copies, temperature, limit):
    samples = [Sample((key, copy)) for key in keys for copy in range(copies)]
    decode(policy, list(map(as_prompt, prompts)), samples, Sampling(temperature, limit))
    return samples
