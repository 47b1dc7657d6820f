"""`tiller doctor --speed`, and the runs that follow it."""

from contextlib import closing
from dataclasses import replace

import pytest

from engine.core.control import Control
from engine.core.events import Notice
from engine.doctor import speed
from engine.models import paths
from engine.settings.loading import changed, load_settings
from engine.trainer import build_trainer
from engine.training.timings import Timing, found_for, keep, shape_of, timings_file
from tests.builders.text import Recorder, write_project

# Seconds that a step gains or loses without each path.
WITHOUT = {"prompt_sharing": 30, "shared_cache": 1, "refilling": -2, "common_prefix": 0.1}


@pytest.fixture(autouse=True)
def like_a_gpu(monkeypatch):
    monkeypatch.setattr(paths, "keeps_fused_attention", lambda: True)
    monkeypatch.setattr(paths, "bytes_worth_sharing", lambda: 0)


def shares_a_cache(policy):
    return policy.fast_paths.shared_cache and policy.budget.is_worth_shared_cache(6, 300, 10)


def test_a_gpu_keeps_the_fused_kernel_unless_memory_or_the_settings_say_otherwise(build_method):
    assert not build_method("dpo").policy.fast_paths.packing
    trainer = build_method("ppo")
    settings, seen = trainer.policy.settings, []
    for changes in ({}, {"train.memory_budget_mb": 1}, {"train.fast_paths": ["prompt_sharing", "shared_cache"]}):
        trainer.configure(changed(settings, changes))
        seen.append(shares_a_cache(trainer.policy))
    assert seen == [False, True, True]


def test_later_runs_take_what_was_quicker_and_earlier_ones_keep_their_paths(tiller, tmp_path, chat_model, monkeypatch):
    def seconds(trainer, step, chosen, control):
        return 10 + sum(WITHOUT.get(name, 0) for name, is_on in chosen.items() if not is_on)

    monkeypatch.setattr(speed._Rehearsal, "seconds", seconds)
    settings = load_settings(toml := write_project(tmp_path, chat_model))
    with closing(build_trainer(settings, Control())) as earlier:
        rows = [line.split() for line in tiller("doctor", "--speed", toml).stdout.splitlines()]
    assert "prompt_sharing 10.00 s 40.00 s 4.00× quicker on".split() in rows  # noqa: SIM905
    [report] = tiller.json("doctor", "--speed", toml)
    verdicts = {row["path"]: row["is_quicker"] for row in report["paths"] if row["path"] in WITHOUT}
    assert verdicts == {"prompt_sharing": True, "shared_cache": True, "refilling": False, "common_prefix": None}
    with closing(build_trainer(settings, Control())) as later:
        assert (shares_a_cache(later.policy), later.policy.refills) == (True, False)
        later.restore(earlier.state())
        assert (shares_a_cache(later.policy), later.policy.refills) == (False, True)


def test_a_timing_bears_only_on_runs_like_its_own(build_method):
    trainer, control = build_method("ppo"), Recorder()
    policy, rows, verdicts = trainer.policy, trainer.dataset.train, {"shared_cache": True, "prompt_sharing": False}
    shape, found = shape_of(policy, rows), []
    unlike = {"prompt_tokens": 999}, {"device": "another"}, {"has_episodes": True}
    for other in ({"rows": 2 * shape.rows}, {"prompt_tokens": 1}, *unlike):
        timings_file().unlink(missing_ok=True)
        keep(Timing(replace(shape, **other), verdicts), control)
        found.append(found_for(policy, rows, control))
    assert found == [verdicts, {"shared_cache": True}, {}, {}, {}]
    timings_file().write_text('[{"shape": 1}]')
    assert found_for(policy, rows, control) == {}
    assert "cannot be read" in control.of(Notice)[0].text


@pytest.mark.slow
def test_with_no_run_it_times_a_random_model_that_samples_and_one_that_is_given_pairs(tiller, monkeypatch):
    monkeypatch.setattr(speed, "_STAND_IN", speed._STAND_IN | {"hidden_size": 32, "intermediate_size": 32})
    for name, value in {"_ROUNDS": 1, "_SYSTEM_TOKENS": 32, "_QUESTION_TOKENS": 4, "_REPLY_TOKENS": 2}.items():
        monkeypatch.setattr(speed, name, value)
    grpo, dpo = ({row["path"]: row for row in report["paths"]} for report in tiller.json("doctor", "--speed"))
    assert min(grpo["shared_cache"]["seconds_off"], dpo["packing"]["seconds_on"]) > 0
    assert "packing" not in grpo
    assert "no fast path" in tiller("doctor", "--speed", "gspo-lab", status=2).stderr
