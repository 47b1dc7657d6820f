import pytest

from engine.core.errors import InputError
from sessions.editing.chains import in_their_chains
from sessions.editing.earlier_runs import load_before_its_start, load_run_settings, origin_of
from sessions.editing.starting import create_runs
from sessions.store.home import all_sessions, find_session
from tests.builders.text import write_project
from tests.tui.driving import using

BRIEF = {"train.steps": 1, "train.eval_every": 0}


@pytest.fixture
def pair(tmp_path, chat_model):
    def writing(adapter="sft.toml", **later):
        sft = write_project(tmp_path, chat_model, BRIEF | {"method.name": "sft", "lora.rank": 2, "rewards": []})
        sft = sft.rename(tmp_path / "sft.toml")
        changes = {"model.adapter": adapter, "model.name": None, "lora.rank": None}
        return [sft, write_project(tmp_path, chat_model, BRIEF | changes | later)]

    return writing


@pytest.mark.parametrize("adapter", ["sft.toml", "sft", "sft-1"])
def test_either_run_of_a_chain_brings_the_other(pair, adapter):
    first, second = create_runs(pair(adapter))
    assert (second.settings.lora.rank, second.settings.model.name) == (2, first.settings.model.name)
    for run in (first, second):
        assert [each.name for each in in_their_chains([run])] == ["sft-1", "run-1"]


def test_a_later_file_that_cannot_follow_leaves_no_run(pair):
    with pytest.raises(InputError, match=r"lora\.rank: the run that it starts from has 2"):
        create_runs(pair(**{"lora.rank": 8}))
    assert not all_sessions()
    with pytest.raises(InputError, match=r"sft\.toml has not been run yet"):
        load_run_settings(pair()[1])
    assert load_before_its_start(pair()[1], {}).lora.rank == 2


def test_each_time_the_second_starts_from_its_own_first(tiller, pair):
    files = pair()
    create_runs(files)  # As if it was interrupted.
    tiller("run", *files)
    tiller("rename", "sft-1", "renamed")
    tiller("resume", "run-1")
    origins = [origin_of(find_session(name)) for name in ("run-1", "run-2")]
    assert [(each.name, each.step) for each in origins] == [("renamed", 1), ("sft-2", 1)]
    tiller("rm", "sft-2", "--yes")
    assert origin_of(find_session("run-2")).session is None


@pytest.mark.slow
def test_sft_first_needs_no_second_file(tiller, tmp_path, chat_model, monkeypatch):
    monkeypatch.setattr("sessions.editing.starting.SFT_FIRST", {"train.steps": 2})
    toml = write_project(tmp_path, chat_model, {"train.steps": 1, "train.success": "vowels"})
    tiller("run", toml, "--sft-first")
    later = find_session("run-1")
    first = origin_of(later).session
    assert (first.settings.method.name, first.steps_done) == ("sft", 2)
    assert first.evaluations.last()["prompts"] == later.evaluations.last()["prompts"]
    assert "pass@1" in tiller("eval", first.name, "--samples", 2).stdout


@pytest.mark.slow
async def test_the_app_goes_along_a_chain(pair):
    first, second = create_runs(pair())
    async with using(first, train=True) as user:
        await user.sees("run-1  ✓ finished")
    assert origin_of(second).name == first.name
