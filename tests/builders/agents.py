"""A small agent under a rule of random weights, which needs no download."""

import tomli_w

from engine.settings.keys import with_changes

SMALL_AGENT = {"weights": "random", "torso": [16], "lstm_size": 4, "head_size": 4, "eval_episodes": 3}


def write_disco_project(folder, changes=None, shaping=None):
    folder.mkdir(exist_ok=True)
    document = {
        "method": {"name": "disco", "num_environments": 2, "rollout_length": 8, **SMALL_AGENT},
        "train": {"steps": 6, "learning_rate": 1e-2, "checkpoint_every": 1, "eval_every": 3},
    }
    if shaping:
        (folder / "shaping.py").write_text(shaping)
        document["rewards"] = [{"name": "shaped", "file": "shaping.py"}]
    (folder / "agent.toml").write_text(tomli_w.dumps(with_changes(document, changes or {})))
    return folder / "agent.toml"
