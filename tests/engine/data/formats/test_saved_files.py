"""Seeded properties of the readers: however the same rows or settings are saved, the same come back."""

import codecs
import csv
import io
import json
import random
import re
import struct
import tracemalloc
import zlib

import pytest

from engine.core import limits
from engine.core.control import Control
from engine.core.errors import InputError
from engine.data.dataset import load_dataset
from engine.data.formats import json_rows
from engine.methods.catalogue import METHODS
from engine.settings import DataSettings
from engine.settings.loading import changed, load_settings, read_document, validate
from sessions.store.writer import as_toml
from tests.builders.text import bare_settings, write_rows

WORDS = ["007", "1.50", "NA", "null", "1e3", "é", "€5", "a,b", "c;d", '"', "'", "\t", "\n", "=1", "\\", "{", "]", "x y"]
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
LABELS = {True: ["true", "True", "TRUE", "1", "yes"], False: ["false", "False", "0", "no"]}


def some_text(chance, words=WORDS):
    return "".join(chance.choices(words, k=chance.randint(1, 5))).strip() or "a"


def as_csv(rows, chance):
    file, newline = io.StringIO(), chance.choice(["\n", "\r\n"])
    quoting = chance.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    writer = csv.writer(file, delimiter=chance.choice(",;\t"), lineterminator=newline, quoting=quoting)
    file.write(chance.choice(["", f"Exported rows{newline}{newline}"]))
    writer.writerow(chance.choice([name, name.upper(), f"{name.title()} "]) for name in rows[0])
    for row in rows:
        writer.writerow(row.values())
        file.write(newline * (chance.random() < 0.2))
    return file.getvalue()


def as_json(rows, chance):
    options = {"ensure_ascii": chance.random() < 0.5}
    lines = chance.choice(["\n", "\r\n", "\n\n"]).join(json.dumps(row, **options) for row in rows)
    wholes = [json.dumps(whole, indent=2, **options) for whole in (rows, {"version": [1], "data": rows, "n": 10})]
    text = chance.choice([lines, *wholes])
    return re.sub(r': "(1\.50|1e3)"', r": \1", text) if chance.random() < 0.5 else text


def load(path, method=None, saved_in="utf-8"):
    """These rows are in no language, so nothing could tell their Windows-1252 from another code page."""
    data = DataSettings(source=str(path), holdout=0, encoding="cp1252" if saved_in == "cp1252" else "auto")
    return load_dataset(data, Control(), method).train.examples


def test_rows_come_back_however_they_were_saved(tmp_path, monkeypatch):
    kto = METHODS["kto"](name="kto")
    for seed in range(300):
        chance = random.Random(seed)
        # Small blocks cut through every kind of word, and through characters of several bytes.
        monkeypatch.setattr(json_rows, "_BLOCK", chance.choice([50, 51, 200, 1 << 20]))
        meant = [(some_text(chance), some_text(chance), chance.random() < 0.5) for _ in range(chance.randint(2, 8))]
        rows = [{"prompt": a, "completion": b, "label": chance.choice(LABELS[label])} for a, b, label in meant]
        suffix, write = chance.choice([(".csv", as_csv), (".jsonl", as_json)])
        (path := tmp_path / f"rows{suffix}").write_bytes(
            write(rows, chance).encode(encoding := chance.choice(ENCODINGS))
        )
        examples = load(path, kto, encoding)
        read = [examples[index] for index in range(examples.size)]
        assert [(each.prompt, each.responses[0].text, each.responses[0].is_desirable) for each in read] == meant, seed


def test_a_damaged_file_gives_rows_or_a_message_that_names_it(tmp_path):
    refused = 0
    for seed in range(300):
        chance = random.Random(seed)
        rows = [{"prompt": some_text(chance), "answer": some_text(chance)} for _ in range(4)]
        suffix, write = chance.choice([(".csv", as_csv), (".jsonl", as_json)])
        content = bytearray(write(rows, chance).encode(encoding := chance.choice(ENCODINGS)))
        place = chance.randrange(len(content))
        content[place : chance.choice([place + 1, len(content)])] = chance.choice([b"", b"\xff", b'"', b"\0", b"["])
        (path := tmp_path / f"rows{suffix}").write_bytes(content)
        try:
            examples, messages = load(path, saved_in=encoding), []
        except InputError as error:
            examples, messages, refused = None, [str(error)], refused + 1
        assert all(str(path) in message for message in messages), seed
        # One damaged byte may change the row that it is in, and no other.
        prompts = [] if messages else [examples[index].prompt for index in range(examples.size)]
        assert sum(prompt not in [row["prompt"] for row in rows] for prompt in prompts) <= 1, seed
    assert 100 < refused < 300


def test_settings_come_back_from_toml_however_it_was_saved(tmp_path):
    for seed in range(200):
        chance = random.Random(seed)
        encoding, method = chance.choice(ENCODINGS), chance.choice(["grpo", "gspo", "dapo", "ppo", "dpo", "sft"])
        words = [*WORDS, '"""', "\r\n", "#", "\x1b", "\x7f"] + ["漢", "😀"] * (encoding != "cp1252")
        changes = {
            "seed": chance.randrange(2**63),
            "data.system": some_text(chance, words),
            "data.template_options": {some_text(chance, words): chance.choice([True, 0, 0.0, ["a"], {"b": -1}])},
            "data.columns.answer": some_text(chance, words),
            "train.learning_rate": chance.random() * 10.0 ** chance.randint(-30, 3),
            "train.gradient_checkpointing": chance.choice([None, True, False]),
            "rewards.exact_match.weight": chance.uniform(-1e6, 1e6),
        }
        chosen = dict(chance.sample(sorted(changes.items()), 4))
        settings = changed(bare_settings(chosen), {"method.name": method})
        text = as_toml(settings).replace("\n", chance.choice(["\n", "\r\n"]))
        (tmp_path / "run.toml").write_bytes(text.encode(encoding))
        assert validate(read_document(tmp_path / "run.toml")) == settings, seed


@pytest.mark.parametrize(
    ("name", "text", "line"),
    [("a.jsonl", '{"prompt": "a"}\n{"prompt": "%s"}', 2), ("a.csv", 'prompt,answer\na,b\n"%s",b', 3)],
)
def test_a_row_past_the_limit_is_refused_by_its_line(tmp_path, monkeypatch, name, text, line):
    monkeypatch.setattr(limits, "MOST_ROW_CHARACTERS", 3_000_000)
    (tmp_path / name).write_text(text % ("x" * 2_900_000))
    assert len(load(tmp_path / name)[1].prompt) == 2_900_000
    (tmp_path / name).write_text(text % ("x" * 3_000_001))
    with pytest.raises(InputError, match=f"line {line}: this row is longer than the limit"):
        load(tmp_path / name)


@pytest.mark.parametrize("side", [16_000, 60_000])
def test_an_image_past_the_limit_is_refused_by_its_header(tmp_path, side):
    chunks = [b"IHDR" + struct.pack(">2I5B", side, side, 8, 0, 0, 0, 0), b"IDAT"]
    parts = (struct.pack(">I", len(each) - 4) + each + struct.pack(">I", zlib.crc32(each)) for each in chunks)
    (tmp_path / "large.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(parts))
    with pytest.raises(InputError, match=r"row 1: .*limit of 250 million pixels"):
        load(write_rows(tmp_path / "rows.jsonl", [{"image": "large.png", "answer": "a"}]))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.toml", b"#" * (limits.MOST_TOML_BYTES + 1), "limit of 4 MB"),
        ("a.toml", b"a = " + b"[" * 5000, "not valid TOML"),
        ("a.jsonl", b'{"prompt": ' + b"[" * 100_000, "line 1: this is not valid JSON"),
        ("a.jsonl", codecs.BOM_UTF8 + b'{"prompt": "a"}\n{"prompt": "\xe9"}', "line 2: this is not text"),
        ("a.jsonl", rb'{"prompt": "\ud83d\ude00 \\ud83d"} {"prompt": "a \ud83d"}', "row 2: .* is half of a character"),
    ],
    ids=["large", "deep", "deep rows", "mixed encodings", "half an emoji"],
)
def test_what_no_person_would_save_is_refused(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        (load_settings if name.endswith("toml") else load)(tmp_path / name)


def test_an_argument_in_another_encoding_is_refused(tiller):
    assert "UTF-8 locale" in tiller("check", "addition", set=["data.system=caf\udce9"], status=2).stderr


def test_rows_are_not_held_in_memory_and_outlast_their_file(tmp_path):
    path = write_rows(tmp_path / "rows.jsonl", [{"prompt": f"{number}" + "x" * 20_000} for number in range(1000)])
    tracemalloc.start()
    try:
        examples = load(path)
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 3
    finally:
        tracemalloc.stop()
    path.write_text("")
    assert examples[999].prompt.startswith("999x")
