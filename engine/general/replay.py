"""`train.replay`: holds the policy close to its base on general prompts, while it learns its task."""

from dataclasses import dataclass
from itertools import batched

from engine.core.control import Control
from engine.core.errors import InputError
from engine.core.prefixes import common_length
from engine.general.base import Base
from engine.general.prompts import UNREADABLE, replay_prompts
from engine.tokens.sequences import TokenSequence

# What a model forgets shows in how it begins a reply, so many openings teach more than a few whole replies.
_REPLY_TOKENS = 12
# The base answers this many prompts at a time, when the first of them is due.
_LOT = 16
# Writing a reply costs more than replaying it, so a lot is used this often before another is written.
_USES = 2
# A smaller pass would go mostly on its overhead, so small steps save up for one.
_LEAST_TOKENS = 96


@dataclass
class Schedule:
    """`taken` counts the replies so far, `owed` the tokens not yet spent, and `waited` the updates since a replay."""

    taken: int = 0
    owed: float = 0.0
    waited: int = 0


class Replay:
    def __init__(self, base: Base) -> None:
        self._base = base
        self._prompts = [prompt for text in replay_prompts() if (prompt := base.asker.question(text, _REPLY_TOKENS))]

    def check_prompts(self) -> None:
        if len(self._prompts) < _LOT:
            raise InputError(f"train.replay: {UNREADABLE} Set it to 0.")

    def take(self, schedule: Schedule, earned: float, control: Control) -> tuple[list[TokenSequence], int]:
        """The next of the base's replies, as many as have been earned, and how many updates earned them."""
        schedule.owed += earned
        schedule.waited += 1
        taken, lots = list[TokenSequence](), list(batched(self._prompts, _LOT))
        if schedule.owed < _LEAST_TOKENS:
            return taken, 0
        while len(taken) < len(self._prompts) and tokens_in([[each] for each in taken]) < schedule.owed:
            in_use = min(len(self._prompts), _LOT * (1 + schedule.taken // (_USES * _LOT)))
            lot, place = divmod(schedule.taken % in_use, _LOT)
            replies = self._base.replies(prompts := list(lots[lot]), _REPLY_TOKENS, control)
            taken.append(self._base.sequences(prompts, replies, control)[place])
            schedule.taken += 1
        schedule.owed = min(0.0, schedule.owed - tokens_in([[each] for each in taken]))
        updates, schedule.waited = schedule.waited, 0
        return taken, updates


def tokens_in(groups: list[list[TokenSequence]]) -> int:
    """What a gradient costs: each prompt counts once, and so does the beginning that they all have."""
    if not groups:
        return 0
    prompts = [group[0].prompt.token_ids[: group[0].shared_length] for group in groups]
    repeated = common_length(min(prompts), max(prompts)) * (len(groups) - 1)
    return sum(map(len, prompts)) - repeated + sum(len(each.targets) for group in groups for each in group)
