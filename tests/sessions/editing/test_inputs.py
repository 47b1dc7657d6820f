import json
import shutil

import pytest

from tests.builders.text import write_project


@pytest.mark.parametrize("options", [[], ["--samples", 2]])
def test_eval_refuses_a_base_model_that_has_changed_until_that_is_accepted(tiller, tmp_path, chat_model, options):
    model = shutil.copytree(chat_model, tmp_path / "model")
    tiller("run", write_project(tmp_path, model, {"train.steps": 1}), "--dir", run := tmp_path / "run")
    config = model / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"rope_theta": 5.0}))
    assert "has changed since the run began (in config.json)" in tiller("eval", run, *options, status=2).output
    tiller("resume", run, "--accept-changes")
    assert tiller.json("eval", run, *options)[0]["step"] == 1
