import csv
import json

import pytest

from engine.core.control import Control
from sessions.new import models
from sessions.new.proposal import Proposal
from sessions.new.questions import choosing
from sessions.new.reading import Source


@pytest.fixture(autouse=True)
def on_a_cpu(tmp_path, monkeypatch):
    """In an empty folder, with 8 GB and no model downloaded."""
    monkeypatch.setattr(models, "this_machine", lambda: models.Machine(8 * 10**9, is_cpu=True))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def save(tmp_path):
    def saving(row_of, count=30, name="rows.jsonl"):
        rows, path = [row_of(n) for n in range(count)], tmp_path / name
        path.parent.mkdir(exist_ok=True)
        with path.open("w", newline="", encoding="utf-8") as file:
            if path.suffix == ".csv":
                csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
            else:
                file.writelines(json.dumps(row) + "\n" for row in rows)
        return path

    return saving


@pytest.fixture
def propose(save):
    def proposing(row_of, count=30, name="rows.jsonl", sft_first=False, **choices):
        source = Source(str(save(row_of, count, name)), {}, Control())
        return choosing(Proposal(source, sft_first=sft_first), choices, Control())

    return proposing
