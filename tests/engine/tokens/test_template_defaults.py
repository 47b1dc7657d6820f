"""What a template decides for itself: whether to think, and today's date."""

import json
import time
from datetime import date

import pytest

from engine.tokens.chat import Chat
from sessions.store.session import Session
from tests.builders import text
from tests.builders.text import TEMPLATE, bare_settings, with_template, write_model, write_project
from tests.builders.vision import write_vision_model, write_vision_project

SWITCH = "{% if enable_thinking is defined and enable_thinking %}1{% else %}0{% endif %}"
DATED = "{{ strftime_now('%Y.%m.%d') }}"


@pytest.fixture
def thinker(tmp_path, monkeypatch):
    monkeypatch.setitem(text.SMALL, "vocab_size", len(text.VOCABULARY) + 2)
    return with_template(write_model(tmp_path / "model"), SWITCH + TEMPLATE, ["<think>", "</think>"])


@pytest.mark.parametrize(
    ("changes", "thinks"),
    [({}, False), ({"data.template_options": {"enable_thinking": True}}, True)],
)
def test_the_templates_own_default_holds_unless_a_setting_says_otherwise(thinker, changes, thinks):
    chat = Chat(thinker, {}, bare_settings(changes))
    assert (chat.as_seen(chat.encode("hi").token_ids)[0], chat.thinks()) == (str(int(thinks)), thinks)


def test_check_shows_it_only_where_there_is_a_switch(tiller, tmp_path, thinker, chat_model):
    assert "Thinking is off (the template's default)" in tiller("check", write_project(tmp_path, thinker)).stdout
    assert "Thinking" not in tiller("check", write_project(tmp_path, chat_model)).stdout


@pytest.fixture
def time_zone(monkeypatch):
    """Zones a day apart stand in for a night's wait."""

    def move_to(zone):
        monkeypatch.setenv("TZ", zone)
        time.tzset()

    yield move_to
    monkeypatch.undo()
    time.tzset()


@pytest.mark.parametrize("sees", [False, True], ids=["text", "images"])
@pytest.mark.slow
def test_a_run_and_its_forks_keep_the_date_that_it_began_on(tiller, tmp_path, time_zone, sees):
    model = (write_vision_model if sees else write_model)(tmp_path / "model")
    with_template(model, DATED + json.loads((model / "tokenizer_config.json").read_text())["chat_template"])
    toml = (write_vision_project if sees else write_project)(
        tmp_path, model, {"train.steps": 2, "train.checkpoint_every": 1}
    )
    time_zone("AAA+12")
    began = date.today().strftime("%Y.%m.%d")
    tiller("run", toml, "--dir", tmp_path / "run")
    time_zone("BBB-12")
    tiller("fork", tmp_path / "run", "--step", 1, "--dir", tmp_path / "fork")
    tiller("resume", tmp_path / "fork")
    assert began in Session(tmp_path / "fork").groups(2)[0].model_input
    assert tiller.history(tmp_path / "fork")[0] == tiller.history(tmp_path / "run")[0]


def test_the_date_can_be_chosen(tiller, tmp_path):
    toml = write_project(tmp_path, with_template(write_model(tmp_path / "model"), DATED + TEMPLATE))
    assert "2020.02.29" in tiller("check", toml, set=["data.date=2020-02-29"]).stdout
    assert "year-month-day" in tiller("check", toml, set=["data.date=yesterday"], status=2).stderr
