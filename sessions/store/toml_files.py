"""Settings as a TOML file that a person can go on editing."""

import tomli_w

from engine.settings import Settings


def as_toml(settings: Settings) -> str:
    document = settings.to_document()
    rewards = document.pop("rewards")
    if "data" in document and not document["data"]["columns"]:
        del document["data"]["columns"]
    # Left to itself, tomli-w may put short rewards inline, and a [[rewards]] could not be added below.
    return "\n".join([tomli_w.dumps(document), *(f"[[rewards]]\n{tomli_w.dumps(reward)}" for reward in rewards)])
