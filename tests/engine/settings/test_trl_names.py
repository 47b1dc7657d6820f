import pytest

from engine.core.errors import InputError
from engine.settings.keys import FIELDS, flatten
from engine.settings.trl_names import TILLERS_NAMES
from tests.builders.text import FIXTURES, bare_settings

# Every field of GRPOConfig, SFTConfig, DPOConfig, RewardConfig and ModelConfig in TRL 1.20, and of PEFT's LoraConfig.
NAMES = (FIXTURES / "trl_setting_names.txt").read_text().split()


def refusal(key):
    try:
        bare_settings({key: 1})
    except InputError as error:
        return str(error)
    return ""


@pytest.mark.parametrize("table", ["", "train.", "method."])
def test_no_name_of_trls_is_answered_with_a_guess(table):
    answers = {name: refusal(table + name).partition("The nearest is")[2].partition("\n")[0] for name in NAMES}
    assert {
        name: ours for name, ours in answers.items() if ours and not ours.endswith((f".{name}.", f" {name}."))
    } == {}


def test_every_name_that_the_advice_gives_exists():
    for ours, _ in TILLERS_NAMES.values():
        assert ours.startswith("rewards.") or ours in FIELDS, ours


@pytest.mark.parametrize(
    ("key", "ours"),
    [("train.save_steps", "train.checkpoint_every"), ("lora.r", "lora.rank"), ("train.top_p", "method.top_p")],
)
def test_a_trl_name_is_answered_with_tillers(key, ours):
    assert ours in refusal(key)
    assert flatten(bare_settings({"method.top_p": 0.9}).to_document())["method.top_p"] == 0.9
