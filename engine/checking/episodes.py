"""What an environment offers, and the first rows as its `reset` leaves them."""

from contextlib import closing
from dataclasses import replace

from engine.checking.rows import MeasuredRow, measure_rows
from engine.core.control import Control
from engine.core.errors import rewards_as_input
from engine.core.records import Metrics
from engine.data.holdout import Selection
from engine.episodes.starting import check_takes_turns, start
from engine.rewards.scorer import Scorer
from engine.settings import Settings
from engine.tokens.chat import Chat
from engine.tokens.tasks import TaskEncoder

# Each is reset twice, which shows whether a group would start alike.
_ROWS_RESET, _COPIES = 4, 2


def measure_episodes(
    chat: Chat, settings: Settings, rows: Selection, control: Control
) -> tuple[list[MeasuredRow], Metrics]:
    check_takes_turns(settings, chat)
    with closing(Scorer(settings)) as scorer, rewards_as_input():
        scorer.check_environment(control)
        pool = scorer.pool
        assert pool
        interface = pool.interface(control)
        measured, encoder = (
            measure_rows(chat, settings, rows.examples, rows.indices, interface.tools),
            TaskEncoder(chat, {}, settings, interface.tools),
        )
        keys = ((settings.seed, "sample", 1, group) for group in range(_ROWS_RESET))
        encoded = enumerate(
            encoder.encode(rows.examples, row.index, key, True) for row, key in zip(measured, keys, strict=False)
        )
        tasks = {place: task for place, task in encoded if task}
        with pool.calling(control):
            reset = start(pool, chat, list(tasks.values()), _COPIES, settings.data.max_prompt_length, control)[0]
    after = [replace(measured[place], prompt=task.prompt) for place, task in zip(tasks, reset, strict=True)]
    # Where `reset` writes the prompt, the rows that were not reset would understate it.
    is_written = any(len(row.prompt) != len(measured[place].prompt) for place, row in zip(tasks, after, strict=True))
    about = {"tools": interface.tools, "responds": interface.responds, "max_turns": pool.settings.max_turns}
    return after if is_written else measured, about
