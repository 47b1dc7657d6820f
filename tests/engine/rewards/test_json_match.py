import json
import socket

import pytest

from engine.core.control import Control
from engine.core.errors import InputError
from engine.rewards.json_match import json_match_reward
from engine.rewards.scorer import Scorer
from engine.settings.loading import anchor
from tests.builders.text import bare_settings, group_of

ANSWER = '{"name": "Mia", "order": 141, "item": {"new": true, "tags": []}}'
SCHEMA = {"properties": {"order": {"$ref": "#/$defs/id"}}, "required": ["order"], "$defs": {"id": {"type": "integer"}}}


@pytest.mark.parametrize(
    ("reply", "score"),
    [
        ('{"item":{"tags":[],"new":true},\n"order":141.0,"name":"Mia"}', 1),
        (f"Sure [1]:\n```json\n{ANSWER}\n```\nAn empty one is {{}}.", 1),
        (f"<think>{{}}</think>It is {ANSWER}, {{as asked}}.", 1),
        (ANSWER.replace("141", '"141"'), 0.75),
        (ANSWER.replace("true", "1"), 0.75),
        (ANSWER.replace('"order"', '"id": 1, "order"'), 0.75),
        ('{"name": "Mia", "item": "tablet"}', 0.25),
        ('{"name": "Mia", "a": 1, "b": 2}', 0),
        (f'{ANSWER} or {{"name": "Jo"}}', 0),
        (f'{{"cut": {ANSWER}', 0),
        (f"<think>{ANSWER}", 0),
        pytest.param("[" * 100_000, 0, id="deep"),
    ],
)
def test_the_score_is_the_share_of_matching_fields_less_invented_ones(reply, score):
    assert json_match_reward(reply, ANSWER) == json_match_reward(reply, json.loads(ANSWER)) == score


def test_an_answer_is_an_array_or_an_object():
    assert [json_match_reward(reply, "['a', 'b']") for reply in ('["a", "b"]', '["a", "b", "c"]')] == [1, 0.5]
    with pytest.raises(ValueError, match="holds no JSON"):
        json_match_reward("{}", "Mia")


def with_schema(schema):
    return bare_settings({"rewards": [{"name": "json_match", "json_schema": schema}]})


def test_a_schema_is_kept_in_the_settings_and_needs_no_answer(tmp_path):
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA, indent=2), encoding="utf-16")
    settings = anchor(with_schema("schema.json"), tmp_path)
    assert settings.rewards == with_schema(SCHEMA).rewards
    groups = [group_of(['{"order": 141}', '{"name": "Mia"}', "none"], answer) for answer in (ANSWER, None)]
    scored = Scorer(settings).score(groups, Control())
    assert [[each.reward for each in group.rollouts] for group in scored] == [[0.25, 0, 0], [1, 0, 0]]


def test_a_schema_refers_to_no_file_and_no_address(tmp_path):
    (tmp_path / "other.json").write_text("{}")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for outside in ((tmp_path / "other.json").as_uri(), f"http://127.0.0.1:{listener.getsockname()[1]}/"):
            with pytest.raises(InputError, match="leads outside the schema"):
                with_schema({"properties": {"a": {"$ref": outside}}})
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    with pytest.raises(InputError, match="not a JSON Schema"):
        with_schema({"type": "text"})
