"""What each card of a group says, which depends on what its method learns from."""

from collections.abc import Callable
from dataclasses import dataclass, field

from rich.text import Text

from engine.core.records import Group, Rollout
from sessions.formatting.wording import number, one_line, rollout_scores, standing
from tui.rollouts import transcript
from tui.rollouts.diff import Diff, with_edits
from tui.widgets.language import say
from tui.widgets.text import aligned

STANDINGS = {
    "chosen": ("✓", "green"),
    "desirable": ("✓", "green"),
    "rejected": ("✗", "red"),
    "undesirable": ("✗", "red"),
}
# They mark the tokens where student and teacher differ most, in that order, and show without colour too.
_RANKS = "¹²³"
# A width and a height.
Room = tuple[int, int]
OBSERVATIONS = {"CartPole": ("position", "velocity", "angle", "spin"), "MountainCar": ("position", "velocity")}


@dataclass(frozen=True)
class Card:
    rollout: Rollout
    headline: Text
    text: Text
    scores: dict[str, float | None]
    notes: list[Text] = field(default_factory=list)
    is_text: bool = True

    @property
    def text_with_ending(self) -> Text:
        finish = self.rollout.finish
        text = self.text if self.text.plain.strip() or finish is None else Text(say("(empty)"), "dim italic")
        return Text.assemble(text, "▌" if finish is None else "", transcript.ending_mark(self.rollout))


def card_count(group: Group) -> int:
    """What was distilled has a card for the student and one for the teacher."""
    return 2 if "pieces" in group.rollouts[0].details else len(group.rollouts)


def cards_of(group: Group, diff: Diff, spell: Callable[[str], str], room: Room | None = None) -> list[Card]:
    """Episodes are abridged for cards with that much `room`."""
    if card_count(group) > len(group.rollouts):
        return [_distilled(group.rollouts[0], model, spell) for model in ("student", "teacher")]
    if "observations" in group.rollouts[0].details:
        return [_played(rollout, str(group.prompt)) for rollout in group.rollouts]
    return [
        Card(each, headline(each), _text(each, group.answer, diff, spell, room), rollout_scores(each))
        for each in group.rollouts
    ]


def _text(rollout: Rollout, answer: object, diff: Diff, spell: Callable[[str], str], room: Room | None) -> Text:
    """Edits against the answer are those of an episode's last turn, which is then shown alone."""
    if not rollout.turns or (diff is not Diff.OFF and rollout.finish and answer is not None):
        return with_edits(rollout, answer, diff, spell)
    if room:
        return transcript.to_fit(rollout, *room)
    return transcript.in_a_line(rollout) if spell is one_line else transcript.in_full(rollout)


def headline(rollout: Rollout) -> Text:
    """Its standing, its reward and its advantage, or how far the writing has come."""
    role = standing(rollout)
    if role in STANDINGS:
        mark, colour = STANDINGS[role]
        reward = "" if rollout.reward is None else f" {number(rollout.reward, '+z.2f')}"
        return Text.assemble((f"{mark} {say(role)}", colour), (reward, "bold"))
    if rollout.details and rollout.reward is None:
        return Text(say("response"), "bold")
    if rollout.reward is None:
        return Text(f"{say('writing') if rollout.finish is None else say('written')} {rollout.length}", "italic")
    if rollout.advantage is None:
        return Text.assemble((number(rollout.reward), "bold"))
    advantage, colour = advantage_of(rollout)
    return Text.assemble((number(rollout.reward), "bold"), (f" {say('adv')} {advantage}", colour))


def advantage_of(rollout: Rollout) -> tuple[str, str]:
    """With its colour."""
    if not rollout.advantage:
        return "0", ""
    return number(rollout.advantage, "+.2f"), "green" if rollout.advantage > 0 else "red"


def _played(rollout: Rollout, environment: str) -> Card:
    """A line for each step: what the agent saw, what it did, and the environment's reward."""
    details = rollout.details
    names = observation_names(environment, details["observations"][0])
    rows = [[say("step"), *names, say("action"), say("reward"), ""]]
    for step, action in enumerate(actions_of(rollout)):
        observation, reward = details["observations"][step], details["environment_rewards"][step]
        seen = [number(each, "+z.2f") for each in observation] if names[1:] else [spelled_observation(observation)]
        end = say("end of the episode") if step in details["ends"] else ""
        rows.append([str(step + 1), *seen, action, number(reward, "+.4g"), end])
    heading, *lines = aligned(rows)
    heading.stylize("dim")
    return Card(rollout, headline(rollout), Text("\n").join([heading, *lines]), rollout_scores(rollout), is_text=False)


def _distilled(rollout: Rollout, model: str, spell: Callable[[str], str]) -> Card:
    """The student's card has the text that was trained on, and the teacher's has its own choices put into it."""
    differences, is_teacher = rollout.details["differences"], model == "teacher"
    ranks = {difference["position"]: rank for rank, difference in enumerate(differences)}
    text, pieces = Text(), rollout.details["pieces"]
    for position, piece in enumerate(pieces):
        if (rank := ranks.get(position)) is not None:
            text.append(spell(differences[rank][model] if is_teacher else piece), "reverse")
            text.append(_RANKS[rank], "bold")
        elif position < len(pieces) - 1 or rollout.finish != "stop":
            text.append(spell(piece))
    notes = [
        Text.assemble((mark, "bold"), f"{each[f'{model}_probability']:4.0%} ", (f"‘{one_line(each[model])}’", "cyan"))
        for mark, each in zip(_RANKS, differences, strict=False)
    ]
    source = say("its own sample") if rollout.details["source"] == "student" else say("on the data's response")
    title = Text(say("teacher"), "bold") if is_teacher else Text.assemble((say("student"), "bold"), f" · {source}")
    return Card(rollout, title, text, rollout_scores(rollout), notes)


def observation_names(environment: str, observation: list[float]) -> list[str]:
    """Of each of its numbers, if the environment is a familiar one."""
    names = OBSERVATIONS.get(environment.partition("-")[0], ())
    return list(map(say, names)) if len(names) == len(observation) else [say("observation")]


def spelled_observation(observation: list[float]) -> str:
    """A one-hot is the number of its state."""
    if len(observation) > 2 and sorted(set(observation)) == [0, 1] and sum(observation) == 1:
        return say("state {number}", number=observation.index(1))
    return " ".join(number(value, "+z.2f") for value in observation)


def actions_of(rollout: Rollout) -> list[str]:
    return rollout.completion.split() if " " in rollout.completion else list(rollout.completion)
