"""Answers a typed prompt with the policy as it is, and as it began. No state of the run changes."""

from dataclasses import replace
from pathlib import Path

from engine.core.control import Control, Unshown
from engine.core.errors import InputError
from engine.core.records import Group, Message, Question, RawPrompt, Rollout, as_turns
from engine.data.images import image_source
from engine.data.messages import with_image_places
from engine.data.pixels import bounded
from engine.data.shapes import DEFAULT_IMAGE_INSTRUCTION, Example
from engine.methods.base import Sampling
from engine.models.policy import Policy
from engine.settings import Settings
from engine.tokens.tasks import Task
from engine.training.collect import collect
from engine.training.scoring import Scoring

# For a method that samples nothing itself.
_GREEDY = Sampling(temperature=0.0, max_length=128)


def answer_both_ways(
    policy: Policy, settings: Settings, scoring: Scoring, question: Question, control: Control
) -> list[Rollout]:
    """Both draw the same random numbers, so they differ by what was learned and not by luck."""
    task, sampling = _task(policy, settings, question), replace(settings.method.sampling or _GREEDY, copies=1)

    def answer() -> Group:
        return collect(policy, [task], 0, sampling, Unshown(control)).groups[0]

    current = answer()
    with policy.as_reference():
        both = replace(current, rollouts=[*current.rollouts, *answer().rollouts])
    return scoring.score_apart(both, _turns(settings, task.example.prompt), Unshown(control)).rollouts


def _turns(settings: Settings, prompt: RawPrompt) -> list[Message]:
    system = [{"role": "system", "content": settings.data.system}] if settings.data.system else []
    return [*system, *as_turns(prompt)]


def _task(policy: Policy, settings: Settings, question: Question) -> Task:
    data = settings.data
    text = question.text or (data.instruction or DEFAULT_IMAGE_INSTRUCTION if question.image else "")
    # A model with no chat template knows no earlier turns.
    history = question.history if policy.chat.has_turns else []
    asked = [*history, *as_turns(text)] if history else text
    try:
        sources = [image_source(str(Path(question.image).expanduser()), Path.cwd())] if question.image else []
        images = [bounded(source.load(), data.max_pixels) for source in sources]
        prompt = policy.chat.encode(_turns(settings, with_image_places(asked, 1) if images else asked), images)
    except ValueError as error:
        raise InputError(f"That prompt cannot be tried: {error}.") from error
    if not (text.strip() and 0 < len(prompt) <= data.max_prompt_length):
        raise InputError(
            f"A prompt needs some text, and at most {data.max_prompt_length} tokens with the conversation before it."
        )
    example = Example(asked, question.answer or None, None, {})
    return Task(example, prompt, (settings.seed, "try", question.attempt), tuple(images))
