"""Settings as a TOML file that a person can go on editing."""

from typing import Any

import tomli_w

from engine.settings import Settings


def as_toml(settings: Settings) -> str:
    document = settings.to_document()
    rewards = document.pop("rewards")
    if "data" in document and not document["data"]["columns"]:
        del document["data"]["columns"]
    return "\n".join([tomli_w.dumps(document), *map(_reward_table, rewards)])


def _reward_table(reward: dict[str, Any]) -> str:
    """Left to itself, tomli-w may put short rewards inline, and a [[rewards]] could not be added below."""
    return tomli_w.dumps({"rewards": reward}).replace("[rewards]", "[[rewards]]", 1)
