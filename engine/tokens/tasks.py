"""A row's responses as tokens to train on, after a prompt that they share."""

from dataclasses import dataclass

from PIL import Image

from engine.core.records import Group, Rollout
from engine.data.examples import Examples
from engine.data.shapes import Example
from engine.methods.base import WeightedMethod
from engine.models.policy import Policy
from engine.tokens.sequences import Conversation, encode_responses, shared_length
from engine.training.collect import Task
from engine.vision.prompts import PromptWithImages


@dataclass(frozen=True)
class Target:
    """Everything from the first trained token on, and the record that its figures are written to."""

    token_ids: list[int]
    weights: list[float]
    rollout: Rollout
    is_desirable: bool = True

    @property
    def trained_tokens(self) -> int:
        return sum(weight > 0 for weight in self.weights)


@dataclass(frozen=True)
class Row:
    example: Example
    prompt: list[int]
    targets: list[Target]
    images: tuple[Image.Image, ...] = ()
    conversations: tuple[Conversation, ...] = ()
    # In place of targets, where the response is yet to be sampled.
    task: Task | None = None

    def as_group(self, step: int, number: int, images: list[str]) -> Group:
        example, rollouts = self.example, [target.rollout for target in self.targets]
        return Group(step, number, example.prompt, None, example.bucket, example.columns, rollouts, images=images)


def prepare_row(policy: Policy, method: WeightedMethod, examples: Examples, index: int) -> Row | None:
    """None if it is too long. Cutting it could remove the response, or an image's slots."""
    example, chat, scale = examples[index], policy.chat, (method.loss_base, method.loss_modifiers)
    with examples.naming_row(index):
        images = examples.load_images(example)
        conversations = encode_responses(chat, examples, example, images, *scale)
        context = conversations[0].context
        if isinstance(context, PromptWithImages) and any(each.context != context for each in conversations):
            raise ValueError("with an image, its conversations may differ only in their last reply")
        if not all(each.context and each.reply for each in conversations):
            raise ValueError("its prompt or its text has no tokens")
    if not all(fits(policy, len(each.context), len(each.weights)) for each in conversations):
        return None
    shared = min(min(each.first_trained, shared_length(context, each.context)) for each in conversations)
    targets = [
        Target(
            [*each.context, *each.reply][shared:],
            each.weights[shared:],
            Rollout(response.text, each.reply, [], "stop"),
            response.is_desirable,
        )
        for each, response in zip(conversations, example.responses, strict=True)
    ]
    return Row(example, policy.beginning(context, shared), targets, tuple(images), tuple(conversations))


def fits(policy: Policy, prompt_tokens: int, all_tokens: int) -> bool:
    data = policy.settings.data
    return prompt_tokens <= data.max_prompt_length and all_tokens <= data.max_length
