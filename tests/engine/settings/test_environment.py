import pytest

from engine.core.errors import InputError
from engine.settings.environment import MADE_UP_TASKS, has_own_reward
from engine.settings.loading import changed, load_settings
from tests.builders.episodes import ECHO

TOML = '[model]\nname = "some/model"\n[method]\nname = "grpo"\n[environment]\nfile = "world.py"\nname = "Echo"\n'


def loaded(folder, more="", changes=None, code=ECHO):
    (folder / "world.py").write_text(code)
    (folder / "run.toml").write_text(TOML + more)
    return load_settings(folder / "run.toml", changes)


def test_a_class_needs_neither_data_nor_rewards(tmp_path):
    settings = loaded(tmp_path)
    assert (settings.data.source, settings.reward_weights) == (MADE_UP_TASKS, [("Echo", 1.0)])
    assert settings.rewards[0].file == settings.environment.file == str(tmp_path / "world.py")


def test_get_reward_joins_the_other_rewards_if_the_class_has_it(tmp_path):
    length = '[[rewards]]\nname = "length"\n'
    assert loaded(tmp_path, length).reward_names == ["length", "Echo"]
    assert loaded(tmp_path, length, code="class Echo: ...").reward_names == ["length"]
    assert loaded(tmp_path, length, {"rewards.Echo.weight": 0.5}).reward_weights[1] == ("Echo", 0.5)
    assert loaded(tmp_path, '[[rewards]]\nname = "Echo"\nweight = 2.0\n').reward_weights == [("Echo", 2.0)]


def test_its_reward_follows_the_class_and_leaves_with_the_method(tmp_path):
    settings = changed(loaded(tmp_path), {"environment.name": "Other", "environment.file": "/other.py"})
    assert [(each.name, each.file) for each in settings.rewards] == [("Other", "/other.py")]
    assert changed(settings, {"method.name": "sft", "data.source": "addition"}).environment is None


@pytest.mark.parametrize(
    ("code", "has_one"),
    [
        ({"a.py": "class A(base.B): ...", "base.py": "class B:\n async def get_reward(self): ..."}, True),
        ({"a.py": "class A(ABC): ..."}, False),
        ({"a.py": "class A(package.Base): ..."}, None),
        ({"a.py": "def A(): ..."}, None),
        ({"a.py": "class A("}, None),
    ],
)
def test_get_reward_is_found_without_running_the_file(code, has_one):
    assert has_own_reward(code, "A") is has_one


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"environment.name": None}, "environment: give `name`"),
        ({"environment.name": None, "environment.tools": ["add"]}, "data.source: this setting is required"),
        ({"environment.max_turn": 3}, "The nearest is environment.max_turns"),
        ({"data.chat_template": False}, "an episode's turns need the template"),
        ({"method": {"name": "dpo"}}, "dpo plays no episodes"),
    ],
)
def test_mistakes_are_named(tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        loaded(tmp_path, changes=changes)
