import json
from urllib.parse import quote

import pytest

from engine.core.errors import InputError, RewardError
from engine.host.secrets import (
    check_has_no_secret,
    keep_secrets_read_by,
    with_references,
    with_secrets,
    without_secrets,
)

KEY = "made-up-9f3a7c1e5b2d8046"


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        *((name, KEY) for name in ("GRADER_KEY", "graderKey", "KEY", "GRADER_KEY_2", "MY_PAT", "DB_PASS", "AUTH")),
        *(("SERVICE_CREDENTIALS", KEY), ("PGPASSWORD", "hunter22"), ("GRADER_TOKEN", 'made "up"\\ é\nsecret')),
        *(("GRADER", "sk-madeup9f3a7c1e5b2d8046"), ("DATABASE_URL", "postgres://me:madeup@localhost/db")),
    ],
)
def test_a_secret_is_hidden_however_it_is_named_or_escaped(monkeypatch, variable, value):
    monkeypatch.setenv(variable, f"{value}\n")
    texts = [f"a{value}b", f"a{value!r}b", f"a{json.dumps(value)}b", f"a{quote(value)}b"]
    hidden = [f"a${variable}b", f"a'${variable}'b", f'a"${variable}"b', f"a${variable}b"]
    assert without_secrets({value: texts, "n": 1}) == {f"${variable}": hidden, "n": 1}
    with pytest.raises(InputError, match=f"grade.py holds the secret in {variable}"):
        check_has_no_secret(texts[1], "grade.py")


def test_a_part_that_is_a_secret_by_itself_is_hidden(monkeypatch):
    monkeypatch.setenv("GRADER_KEYS", f"{KEY},other-{KEY[::-1]}")
    monkeypatch.setenv("DATABASE_URL", "postgres://me:madeup12@localhost/db")
    assert without_secrets(f"{KEY} madeup12") == "$GRADER_KEYS $DATABASE_URL"


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        *(("GRADER_KEY", each) for each in ("", "1", "true", "EMPTY", "password", "12345678", "/usr/bin/env")),
        *(("ANSWER_KEY", "ground_truth"), ("EOS_TOKEN", "<|endoftext|>"), ("MAX_TOKENS", "100000000000")),
        *(("GIT_AUTHOR", "Somebody Or Other"), ("GRADER_KEY_FILE", "keys/grader.txt"), ("KEYBOARD", "international")),
    ],
)
def test_a_harmless_value_is_left_alone(monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    assert without_secrets(text := f"It is {value}.") == with_references(text) == text


def test_a_reference_gives_the_value_that_the_variable_has_then(monkeypatch):
    for variable, value in {"LONG_KEY": KEY, "SHORT_KEY": "abc", "UNTOLD": KEY[::-1]}.items():
        monkeypatch.setenv(variable, value)
    given = {"headers": [f"Bearer {KEY}x"], "key": "abc", "token": KEY[::-1], "mode": "abc", "form": "$HOME ${a}"}
    stored = with_references(given)
    assert stored == given | {
        "headers": ["Bearer ${env:LONG_KEY}x"],
        "key": "${env:SHORT_KEY}",
        "token": "${env:UNTOLD}",
    }
    assert with_secrets(stored) == given
    assert without_secrets(KEY[::-1]) == "$UNTOLD"
    monkeypatch.setenv("SHORT_KEY", "new")
    assert with_secrets(stored)["key"] == "new"
    monkeypatch.delenv("LONG_KEY")
    with pytest.raises(RewardError, match="the variable LONG_KEY is not set"):
        with_secrets(stored)


def test_a_variable_that_code_reads_as_a_key_is_a_secret(monkeypatch):
    monkeypatch.setenv("GRADER_ACCESS", KEY)
    monkeypatch.setenv("COMMIT", KEY[::-1])
    keep_secrets_read_by('Client(api_key=os.getenv("GRADER_ACCESS"))\nrevision = os.environ["COMMIT"]')
    assert without_secrets(f"{KEY} {KEY[::-1]}") == f"$GRADER_ACCESS {KEY[::-1]}"
