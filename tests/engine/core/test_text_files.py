import pytest

from engine.core.errors import InputError
from engine.core.text_files import open_text
from tests.builders.text import bare_settings

SENTENCES = {
    "cp1251": "Сколько будет два плюс два?,Получится четыре",
    "gbk": "二加二等于几？,答案是四",
    "big5": "二加二等於幾？,這個答案是四",
    "cp932": "二足す二は何ですか,答えは四です",
    "cp1252": "Où est le café?,À côté de l’hôtel",
    "utf-8": "Où? Где? 哪里,😀",
    "utf-16": "Où? Где? 哪里,😀",
}


def read(path, encoding="auto"):
    with open_text(path, encoding) as file:
        return file.read()


@pytest.mark.parametrize("encoding", SENTENCES)
@pytest.mark.parametrize("plain_lines", [0, 40_000])
def test_the_encoding_is_found_however_much_ascii_comes_first(tmp_path, encoding, plain_lines):
    text = "prompt,answer\n" + "two and two,four\n" * plain_lines + f"{SENTENCES[encoding]}\n" * 20
    (tmp_path / "rows.csv").write_bytes(text.encode(encoding))
    assert read(tmp_path / "rows.csv") == text


def test_a_named_encoding_overrules_and_a_wrong_one_is_refused(tmp_path):
    (path := tmp_path / "rows.csv").write_bytes("prompt\nПривет\n".encode("koi8-r"))
    assert read(path, "koi8-r") == "prompt\nПривет\n"
    with pytest.raises(InputError, match=r"line 2: this is not text in utf-8.*data\.encoding"):
        read(path, "UTF8")
    with pytest.raises(InputError, match=r"data\.encoding: 'hex' is no encoding"):
        bare_settings({"data.encoding": "hex"})
