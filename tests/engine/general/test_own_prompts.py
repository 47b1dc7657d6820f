import pytest

from engine.core.errors import InputError
from engine.general.own_prompts import read_prompts

TURNS = '[{"role": "user", "content": "Hi, 你好"}, {"role": "assistant", "content": "Hello"}]'


@pytest.mark.parametrize(
    ("name", "text", "encoding"),
    [
        ("a.txt", "Hi, 你好\r\n\r\n  Why?  \r\n", "utf-16"),
        ("a", "Hi, 你好\nWhy?", "utf-8-sig"),
        ("a.csv", 'id,Question\r\n1,"Hi, 你好"\r\n2,\r\n3,Why?\r\n', "utf-8-sig"),
        ("a.jsonl", '{"prompt": "Hi, 你好"}\n\n{"prompt": "Why?"}\n', "utf-8"),
    ],
)
def test_prompts_are_read_as_users_save_them(tmp_path, name, text, encoding):
    (tmp_path / name).write_bytes(text.encode(encoding))
    assert read_prompts(tmp_path / name) == ["Hi, 你好", "Why?"]


def test_a_conversation_loses_its_last_reply(tmp_path):
    (path := tmp_path / "a.jsonl").write_text(f'{{"messages": {TURNS}}}')
    assert read_prompts(path) == [[{"role": "user", "content": "Hi, 你好"}]]


@pytest.mark.parametrize(
    ("name", "text", "told"),
    [
        ("a.txt", "\n \n", "no prompts"),
        ("a.txt", "Why?\n" * 101, "at most 100"),
        ("a.txt", "x" * 30_000, "20000 characters"),
        ("a.csv", "id,ticket\n1,Why?\n", "row 1: it has no column named prompt"),
        ("a.jsonl", '{"prompt": [1, 2]}', "neither text nor"),
    ],
    ids=["empty", "many", "long", "columns", "numbers"],
)
def test_a_file_that_will_not_do_is_refused(tmp_path, name, text, told):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=told):
        read_prompts(tmp_path / name)
