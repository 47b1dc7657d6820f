import pytest

from engine.core.errors import InputError
from engine.core.records import Rollout
from engine.rewards.success import success_candidates
from engine.settings.loading import anchor
from tests.builders.judges import judged_settings
from tests.builders.text import bare_settings

URL, SECRET = "http://localhost:8080/v1", "sk-proj-0aB1cD2eF3gH4iJ5kL6m"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"rubric": " "}, "needs a `rubric`"),
        ({"model": ""}, "needs a `model`"),
        ({"api_key_env": "JUDGE_KEY"}, "for a judge with a `url`"),
        ({"url": ""}, "give an address"),
        ({"url": "localhost:8080"}, "give an address"),
        ({"url": "http://localhost:port/v1"}, "give an address"),
        ({"url": f"{URL}/chat/completions"}, "leave out"),
        ({"url": URL, "args": {"stream": True}}, "cannot set `stream`"),
        ({"function": "cer"}, "`rubric` applies to the built-in 'judge' only"),
    ],
)
def test_mistakes_are_refused(options, cause):
    with pytest.raises(InputError, match=cause):
        judged_settings(**options)


@pytest.mark.parametrize(
    "options",
    [
        *({"api_key_env": each} for each in (SECRET, [SECRET], "gsk_0aB1cD2eF3gH4iJ5", "A0B1C2D3E4F5A6B7")),
        *({"url": each} for each in (SECRET, f"http://me:{SECRET}@localhost/v1", f"{URL}?key=0aB1", f"{URL}/{SECRET}")),
        *({"model": SECRET}, {"args": {"api_key": "0aB1"}}, {"api_key": SECRET}),
    ],
)
def test_a_key_is_refused_and_not_repeated(options):
    with pytest.raises(InputError, match=r"rewards\.good") as raised:
        judged_settings(**{"url": URL} | options)
    assert "0ab1" not in str(raised.value).lower()
    assert "a0b1" not in str(raised.value).lower()


@pytest.mark.parametrize("name", ["JUDGE_KEY", "OPENAI_API_KEY", "OPENROUTER_KEY_2", "GPT4_KEY"])
def test_a_variables_name_is_taken(name):
    assert judged_settings(url=URL, api_key_env=name).rewards[0].api_key_env == name


def test_a_users_own_function_may_still_be_called_judge():
    [_, own] = bare_settings({"rewards.judge.file": "/own.py"}).rewards
    assert (own.is_judge, own.retries, own.concurrency) == (False, 0, 1)


def test_only_a_local_judges_folder_is_a_path(tmp_path):
    def model(**options):
        return anchor(judged_settings(**options), tmp_path).rewards[0].model

    assert model(model="./mine") == str(tmp_path.resolve() / "mine")
    assert model(model="./mine", url=URL) == "./mine"
    assert model() == "some/judge"


def test_a_completion_passes_where_yes_is_the_likelier():
    [success] = success_candidates(judged_settings()).likeliest
    assert [success.of(Rollout("", [], [], "stop", {"good": score})) >= 1 for score in (0.4, 0.6)] == [False, True]
