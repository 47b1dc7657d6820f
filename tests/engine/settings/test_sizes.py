import pytest

from engine.core.errors import InputError
from tests.builders.text import bare_settings, write_project


@pytest.mark.parametrize("command", ["check", "run"])
@pytest.mark.parametrize(
    "assignments",
    [
        ["method.num_generations=1000000"],
        ["train.batch_size=1000000000"],
        ["method.max_completion_length=1000000000"],
        ["lora.rank=100000000"],
        ["train.batch_size=60000", "method.num_generations=4000"],
        ["sweep.lora.rank=[4, 100000000]"],
    ],
)
def test_a_size_past_its_limit_is_refused_and_nothing_is_made(tmp_path, chat_model, tiller, command, assignments):
    said = tiller(command, write_project(tmp_path / "project", chat_model), set=assignments, status=2).stderr
    assert "past the limit" in said
    assert not list(tmp_path.glob("home/sessions/*"))


def test_a_pattern_is_limited_by_its_repeats_written_out():
    def with_pattern(pattern):
        return bare_settings({"rewards": [{"name": "regex", "pattern": pattern}]}).rewards[0].pattern

    for huge in ("((((a{1000}){1000}){1000}){1000})", "(?:[a)]{1000,}b){1000}"):
        with pytest.raises(InputError, match="past the limit"):
            with_pattern(huge)
    for usual in (r"(\d{4}-){1000}", "(.{0,100000}){0,1000}", r"\\boxed\{1000000\}"):
        assert with_pattern(usual) == usual
