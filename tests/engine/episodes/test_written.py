import pytest

from engine.checking.report import check
from engine.core.control import Control
from engine.settings.loading import load_settings
from tests.builders.episodes import call, write_episodes, write_model_with_habit

COUNTER = '''
class Counter:
    total = 0

    def count(self) -> int:
        """Counts."""
        self.total += 1
        return self.total

    def get_reward(self):
        return self.total / 2
'''


@pytest.mark.slow
def test_check_plays_the_calls_in_a_completion(tmp_path):
    changes = {"environment.name": "Counter", "environment.tools": ["python"], "rewards": [{"name": "exact_match"}]}
    settings = load_settings(write_episodes(tmp_path, write_model_with_habit(tmp_path / "model"), COUNTER, changes))
    texts = [call("count"), call("count") + call("python", code="6 * 7") + " 000", "000", "<tool_call>{"]
    samples = check(settings, Control(), texts)["samples"]
    assert [list(sample["rewards"].values()) for sample in samples] == [[0, 0.5], [1, 0.5], [1, 0], [0, 0]]
    assert [turn["content"] for turn in samples[1]["turns"]] == ["", "1", "42", "000"]
