"""The passes of given responses, packed wherever the model allows it, against one plain pass for each sequence."""

import mlx.core as mx
import numpy as np
import pytest
from mlx import nn
from mlx.utils import tree_flatten
from mlx_lm.models import llama

from engine.core.control import Control
from engine.core.records import Rollout
from engine.learners.batch import LossOutput
from engine.learners.planning import plan_passes
from engine.models.load import load_policy
from engine.models.passes.training_mode import training_mode
from engine.models.text import backend as text_backend
from engine.models.vision.features import embed
from engine.models.vision.passes import plain_logits
from engine.settings.loading import changed, validate
from engine.tokens.prompt import Prompt
from engine.tokens.sequences import TokenSequence
from engine.training.gradients import accumulate
from tests.builders import text as builders
from tests.builders.passes import sequences_of
from tests.builders.text import write_model
from tests.builders.vision import write_vision_model, writing

SYSTEM = [1, 9, 14, 17, 30, 18, 21]
PROMPTS = [[*SYSTEM, 15, 16, 12], [1], [*SYSTEM, 11], [1, 12, 13], [*SYSTEM, 15, 16, 12]]
REPLIES = [[25, 26, 27, 28, 29, 20, 21, 22, 2], [2]]
# The weights of a conversation's tokens before its last reply: an earlier reply, then a question.
EARLIER = [1.0, 0.5, 0.0, 0.0, 0.0]
SCALED_ROPES = {
    "llama3": {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 16}
    | {"low_freq_factor": 1.0, "high_freq_factor": 4.0},
    "yarn": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16},
}
PADDED = {"qwen3_5", "mamba", "gpt2"}
QUICK = ("llama", "gemma3_text", "qwen3_5")


def policy_of(folder, changes=None, with_images=False):
    document = {"model": {"name": str(folder)}, "data": {"source": "none"}, "method": {"name": "sft"}}
    settings = changed(validate(document), {"lora.rank": 4} | (changes or {}))
    policy = load_policy(settings, Control(), with_images)
    policy.set_weights({name: w + 0.02 * mx.random.normal(w.shape) for name, w in policy.weights().items()})
    return policy


def conversations(prompt):
    """Each is trained on from the last few tokens of its prompt."""
    before = [0.0] * (len(prompt) - len(EARLIER))
    return [
        TokenSequence(prompt, reply, before + EARLIER + [1.0] * len(reply), len(before), Rollout("", reply, [], "stop"))
        for reply in REPLIES
    ]


def check_against(policy, groups, plain_logprobs):
    """`plain_logprobs` gives those of a sequence's targets."""

    def plain():
        rows = {id(each): plain_logprobs(each) for group in groups for each in group}
        weights = {id(each): mx.array(each.weights[each.shared_length :]) for group in groups for each in group}
        return sum((rows[key] * weights[key]).sum() for key in rows), rows

    def loss(batch):
        logprobs = policy.logprobs(batch)
        return LossOutput((logprobs * batch.weights_BT()).sum(), {"logprobs": logprobs})

    def flat(gradient):
        return np.concatenate([np.ravel(part) for _, part in sorted(tree_flatten(gradient))])

    with training_mode(policy.network):
        (_, rows), expected = nn.value_and_grad(policy.network, plain)()
    for tokens, checkpointing in [(999, False), (36, True)]:
        sizes = {"train.micro_batch_tokens": tokens, "train.gradient_checkpointing": checkpointing}
        policy.configure(changed(policy.settings, sizes))
        batches = plan_passes(policy.budget, groups, divisible=False)
        assert {batch.is_packed for batch in batches} == {policy.fast_paths.packing}
        total = accumulate(policy, batches, loss, Control())
        for batch, aux in zip(batches, total.aux, strict=True):
            for each, row in zip(batch.sequences, np.array(aux["logprobs"]), strict=True):
                has_weight = np.array(each.weights[each.shared_length :]) > 0
                np.testing.assert_allclose(row[: len(has_weight)], np.array(rows[id(each)]) * has_weight, atol=1e-4)
        assert np.abs(flat(total.by_weight) - flat(expected)).max() < 2e-4 * np.abs(flat(expected)).max()


@pytest.mark.parametrize(
    "kind",
    [
        kind if kind in QUICK else pytest.param(kind, marks=pytest.mark.slow)
        for kind in [*builders.ARCHITECTURES, *SCALED_ROPES, "4-bit", "full weights"]
    ],
)
def test_logprobs_and_gradient_equal_the_plain_ones(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(text_backend, "attention_span_tokens", lambda _: 6)
    monkeypatch.setitem(builders.ARCHITECTURES, "llama", {"rope_scaling": SCALED_ROPES.get(kind)})
    folder = write_model(tmp_path, kind if kind in builders.ARCHITECTURES else "llama", kind == "4-bit")
    policy = policy_of(folder, {"lora.rank": 0} if kind == "full weights" else {})
    assert policy.fast_paths.packing == (kind not in PADDED)

    def plain_logprobs(each):
        logits = policy.network(mx.array([each.prompt.token_ids + each.reply]))[0, each.shared_length - 1 : -1]
        return -nn.losses.cross_entropy(logits, mx.array(each.targets))

    groups = [sequences_of(prompt, REPLIES) for prompt in PROMPTS]
    check_against(policy, [*groups, conversations(Prompt([*SYSTEM, 22, 23, 24, 25, 26, 27]))], plain_logprobs)


@pytest.mark.slow
def test_a_vision_model_is_not_packed_and_makes_no_logits_between_replies(tmp_path):
    policy = policy_of(write_vision_model(tmp_path, "idefics3"), with_images=True)
    assert not policy.fast_paths.packing
    prompt = policy.chat.encode("read all of this", [writing("abc")])

    def plain_logprobs(each):
        reach = len(prompt) - each.shared_length
        written = mx.array([[*each.reply, 0]])
        logits = plain_logits(policy.network, prompt, embed(policy.network, prompt), written, reach)[0, :-1]
        return -nn.losses.cross_entropy(policy.allowed(logits), mx.array(each.targets))

    check_against(policy, [conversations(prompt)], plain_logprobs)


def test_a_pass_is_filled_by_the_tokens_that_it_runs(chat_model):
    budget = policy_of(chat_model, {"train.micro_batch_tokens": 16}).budget
    groups = [sequences_of([*start, 5 + row, 3], [[20, 2]]) for row in range(3) for start in (SYSTEM, [1, 4])]
    # Three rows of 3 tokens after 2 in common, and then three after 7 in common.
    batches = plan_passes(budget, groups, divisible=False)
    assert [(len(batch.groups), batch.tokens) for batch in batches] == [(3, 11), (3, 16)]


@pytest.mark.parametrize("fault", ["ignores its mask", "ignores its offset", "reckons with its offset"])
def test_a_model_that_handles_positions_or_masks_itself_is_not_packed(chat_model, monkeypatch, fault):
    call = llama.Attention.__call__

    def attention(layer, x, mask=None, cache=None):
        if type(cache).__name__ == "_PackedCache":
            mask = "causal" if fault == "ignores its mask" else mask
            cache = None if fault == "ignores its offset" else cache
        if cache is not None and fault == "reckons with its offset":
            x = x * (1 + mx.array(cache.offset // 8192).max())
        return call(layer, x, mask, cache)

    monkeypatch.setattr(llama.Attention, "__call__", attention)
    paths = policy_of(chat_model).fast_paths
    assert (paths.prompt_sharing, paths.packing) == (True, False)
