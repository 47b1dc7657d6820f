import shutil
from contextlib import closing

import psutil
import pytest

from engine.core.errors import RewardError
from engine.rewards.scorer import Scorer
from tests.builders.judges import judged_settings, verdicts_of
from tests.builders.text import group_of

pytestmark = pytest.mark.slow


def judge_processes():
    return [
        child
        for child in psutil.Process().children()
        if child.status() != psutil.STATUS_ZOMBIE and "engine.workers.child" in " ".join(child.cmdline())
    ]


def test_one_process_serves_every_scorer_and_is_started_only_for_a_new_verdict(chat_model, tmp_path):
    settings, other = (judged_settings(tmp_path, model=str(chat_model), rubric=each) for each in ("good?", "bad?"))
    with closing(Scorer(settings)) as scorer:
        first = verdicts_of(scorer, group_of(["a", "b"]))
        assert 0 < first[0][0] != first[1][0] < 1
        [process] = judge_processes()
        with closing(Scorer(other)) as trial:
            assert verdicts_of(trial, group_of(["a", "b"])) != first
        scorer.configure(other)
        verdicts_of(scorer, group_of(["c"]))
        assert judge_processes() == [process]
        process.kill()
        with pytest.raises(RewardError, match="its process ended with status -9"):
            verdicts_of(scorer, group_of(["d"]))
        assert verdicts_of(scorer, group_of(["d"]))[0][0] > 0
    assert not judge_processes()
    moved = shutil.copytree(chat_model, tmp_path / "moved")
    with closing(Scorer(judged_settings(tmp_path, model=str(moved), rubric="good?"))) as scorer:
        assert verdicts_of(scorer, group_of(["a", "b"])) == first
        assert not judge_processes()
        (moved / "config.json").unlink()
        scorer.close()
        with pytest.raises(RewardError, match=r"Reward 'good' failed: `model`: .* has no config\.json"):
            verdicts_of(scorer, group_of(["a"]))
