import gzip

import pytest

from engine.core.errors import InputError
from engine.core.text_files import open_text
from tests.builders.text import bare_settings

SENTENCES = {
    "cp1251": "Сколько будет два плюс два?,Получится четыре",
    "cp1250": "Gdzie leży Łódź?,W środku Polski",
    "cp1254": "İki artı iki kaç eder?,Dört değil mi",
    "cp1253": "Πόσο κάνει δύο και δύο;,Τέσσερα",
    "cp949": "이 더하기 이는 얼마입니까?,답은 넷입니다",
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


@pytest.mark.parametrize("signs", ["10² – ½,99.5", "20°C ± 2,¼ ¾", "5 µm ÷ 2,§ 3"])
@pytest.mark.parametrize("lines", [1, 20])
def test_signs_alone_are_read_right_or_refused(tmp_path, signs, lines):
    text = "prompt,answer\n" + f"{signs}\n" * lines
    (path := tmp_path / "rows.csv").write_bytes(text.encode("cp1252"))
    try:
        outcome = read(path)
    except InputError as error:
        outcome = str(error)
    assert outcome == text or "data.encoding" in outcome
    assert read(path, "cp1252") == text


@pytest.mark.parametrize("line", ["Où est le café?", "Сколько будет два?", "Natalia sold clips, and it’s April."])
def test_a_damaged_byte_does_not_turn_utf_8_into_a_code_page(tmp_path, line):
    sound = f"{line}\n".encode() * 9
    (path := tmp_path / "rows.csv").write_bytes(sound + b"caf\xe9 noir\n" + sound)
    with pytest.raises(InputError, match="line 10: this is not text in utf-8"):
        read(path)


def test_gzipped_text_is_read_unless_it_is_cut_short(tmp_path):
    packed = gzip.compress(SENTENCES["cp1253"].encode("cp1253"))
    (path := tmp_path / "rows.csv.gz").write_bytes(packed)
    assert read(path) == SENTENCES["cp1253"]
    path.write_bytes(packed[:-9])
    with pytest.raises(InputError, match="damaged or cut short"):
        read(path)
