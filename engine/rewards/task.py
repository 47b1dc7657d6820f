"""The built-in `task`: 1 if a reply gives a right answer to its problem from the library, and otherwise 0."""

from engine.core.control import Control
from engine.core.records import Group, Rollout
from engine.library.catalogue import check_installed
from engine.rewards.replies import after_thinking
from engine.settings import RewardSettings
from engine.workers.user_files import LEAST_SECONDS_TO_LOAD
from engine.workers.worker import Worker


def given_answer(reply: str) -> str:
    """What the last `<answer>` holds, or else the whole reply."""
    text = after_thinking(reply)
    before, closing, _ = text.rpartition("</answer>")
    _, opening, answer = before.rpartition("<answer>")
    return answer if opening and closing else text


def score_answers(
    worker: Worker, reward: RewardSettings, pairs: list[tuple[Group, Rollout]], control: Control
) -> list[float | None]:
    check_installed()
    cases = [(given_answer(rollout.completion), _problems(group)) for group, rollout in pairs]
    request = {"function": "engine.library.checks:score", "arguments": {"cases": cases}}
    scores: list[float | None] = worker.call(request, max(reward.timeout, LEAST_SECONDS_TO_LOAD), control)["result"]
    return scores


def _problems(group: Group) -> list[dict[str, object]]:
    """A row of the user's own is compared with each of its answers, as most tasks are with their one."""
    metadata = group.columns.get("metadata")
    is_of_a_task = isinstance(metadata, dict) and metadata.get("source_dataset") == group.columns.get("task", "")
    of_task = {"task": group.columns["task"], "metadata": metadata} if is_of_a_task else {"task": "", "metadata": {}}
    answers = group.answer if isinstance(group.answer, list) else [group.answer]
    return [of_task | {"question": "", "answer": str(each)} for each in answers if each is not None]
