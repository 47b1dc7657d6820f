"""What an export holds beside its weights."""

import json
import shlex

import mlx_lm
import pytest

from engine.core.control import Control
from engine.core.errors import InputError
from engine.data.pixels import bounded
from engine.export.writing import Export
from engine.models.load import load_policy, settings_for
from engine.models.vision.chat import VisionChat
from engine.training.optimizer import Optimizer
from tests.builders.marks import slow_after
from tests.builders.text import VOCABULARY, bare_settings, write_model, write_project
from tests.builders.vision import write_vision_model, writing


def read(file):
    return json.loads(file.read_text())


def export_of(model, folder, changes=None, with_images=False):
    folder.mkdir()
    policy = load_policy(bare_settings({"model.name": str(model), **(changes or {})}), Control(), with_images)
    return policy, Export(policy, Optimizer(policy).master, folder)


def test_a_whole_model_stops_where_the_run_stopped(chat_model, tmp_path):
    export_of(chat_model, out := tmp_path / "out", {"method.stop": ["<s>", "the end"]})[1].as_whole_model(None)
    ends = [VOCABULARY[token] for token in ("<s>", "</s>", "<|end|>")]
    assert read(out / "generation_config.json") == {"eos_token_id": ends, "stop_strings": ["<s>", "the end"]}
    assert (read(out / "config.json")["eos_token_id"], mlx_lm.load(str(out))[1].eos_token_ids) == (ends, set(ends))


def test_the_command_that_tries_an_adapter_names_the_end_token_and_is_one_line(tiller, chat_model, tmp_path):
    changes = {"train.steps": 1, "train.eval_every": 0, "data.system": "it's\nshort"}
    tiller("run", write_project(tmp_path, chat_model, changes))
    line = tiller("export", "run-1", "--to", tmp_path / "my adapter").stdout.splitlines()[-1]
    assert shlex.split(line)[5:9] == ["--adapter-path", str(tmp_path / "my adapter"), "--extra-eos-token", "<|end|>"]
    assert r"--system-prompt $'it\x27s\nshort'" in line


@pytest.mark.parametrize("kind", ["as_trained", "as_peft", "as_whole_model"])
def test_no_path_and_no_unrelated_file_is_exported(tmp_path, kind):
    model, out = write_model(tmp_path / "base"), tmp_path / "out"
    paths = {"_name_or_path": "../private", "vocab_file": f"{model}/vocab.json", "text": {"name_or_path": str(model)}}
    for name, more in {"config.json": {"auto_map": {"AutoModel": "own.Model"}}, "tokenizer_config.json": {}}.items():
        (model / name).write_text(json.dumps(read(model / name) | paths | more))
    own = {"own.py": "from .layers import Block", "layers.py": "open('table.txt')", "table.txt": ""}
    unrelated = dict.fromkeys(["notes.txt", "rows.jsonl", "train.py", "trainer_state.json", "tokenizer_notes.txt"], "")
    for name, text in (own | unrelated).items():
        (model / name).write_text(text)
    getattr(export_of(model, out)[1], kind)(*[None] if kind == "as_whole_model" else [])
    written = {file.name: file.read_bytes() for file in out.iterdir()}
    assert [name for name, content in written.items() if bytes(tmp_path) in content or b"private" in content] == []
    assert written.keys() & (own | unrelated).keys() == (own.keys() if kind == "as_whole_model" else set())


@pytest.mark.parametrize(
    ("architecture", "changes"),
    slow_after(
        1,
        [
            ("idefics3", {"data.image_splitting": False}),
            ("idefics3", {"data.max_pixels": 64 * 64}),
            ("qwen2_5_vl", {"data.max_pixels": 112 * 112}),
            ("qwen3_5", {"data.max_pixels": 32 * 32}),
            ("glm_ocr", {"data.max_pixels": 112 * 112}),
            ("deepseekocr", {"data.image_splitting": False}),
        ],
    ),
)
def test_a_whole_model_prepares_images_as_the_run_did(tmp_path, small_sam, architecture, changes):
    model, out, image = write_vision_model(tmp_path / "base", architecture), tmp_path / "out", writing("42", (896, 896))
    policy, export = export_of(model, out, changes, with_images=True)
    export.as_whole_model(None)
    by_base, by_export = (
        len(VisionChat(folder, policy.network.config, bare_settings()).encode("read.", [image]))
        for folder in (model, out)
    )
    assert by_export == len(policy.chat.encode("read.", [bounded(image, changes.get("data.max_pixels"))])) < by_base


def test_an_adapter_finds_a_local_base_by_its_weights(tmp_path, chat_model):
    export_of(base := write_model(tmp_path / "base", "qwen3"), out := tmp_path / "out")[1].as_trained()
    settings = bare_settings({"model.name": str(chat_model), "method.name": "ppo", "method.ref_model": str(out)})
    assert settings_for(settings, "ref_model").model.name == str(base)
    (tmp_path / "sent").mkdir()
    settings = bare_settings(
        {
            "model.name": str(chat_model),
            "method.name": "ppo",
            "method.ref_model": str(out.rename(tmp_path / "sent/out")),
        }
    )
    base = base.rename(tmp_path / "moved")
    with pytest.raises(InputError, match=r"method\.ref_model: .* 'base', which has moved or changed"):
        settings_for(settings, "ref_model")
    assert str(base.rename(tmp_path / "sent/base")) == settings_for(settings, "ref_model").model.name
