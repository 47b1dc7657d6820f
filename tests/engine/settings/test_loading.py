import pytest

from engine.core.errors import InputError
from engine.settings.keys import FIELDS, parse_assignments
from engine.settings.loading import changed, load_settings
from engine.settings.reference import reference_page
from engine.settings.sweeps import arms_of
from tests.builders.text import CHECKOUT, bare_settings

TOML = """
[model]
name = "some/model"
[data]
source = "train.jsonl"
[method]
name = "grpo"
[[rewards]]
name = "cer"
[[rewards]]
name = "brief"
file = "rewards.py"
"""


def load(folder, *assignments, text=TOML):
    (folder / "run.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_settings(folder / "run.toml", parse_assignments(list(assignments)))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("grpo", (0, None, "group")),
        ("gspo", (0, None, "group")),
        ("dapo", (0, 0.28, "group")),
        ("dr_grpo", (0, None, "none")),
    ],
)
def test_each_method_has_its_own_defaults_even_when_switched_to(name, expected):
    for start in ("grpo", "dapo", "dr_grpo"):
        method = changed(bare_settings({"method.name": start}), {"method.name": name}).method
        assert (method.beta, method.epsilon_high, method.scale_rewards) == expected
        assert (method.epsilon, method.num_generations, method.max_completion_length) == (0.2, 8, 256)
    assert changed(bare_settings({"method.beta": 0.5}), {"method.name": name}).method.beta == 0.5


def test_relative_paths_start_at_the_toml_and_hub_ids_stay(tmp_path):
    settings = load(tmp_path)
    assert settings.model.name == "some/model"
    assert settings.data.source == str(tmp_path / "train.jsonl")
    assert settings.rewards[1].file == str(tmp_path / "rewards.py")
    (tmp_path / "some" / "model").mkdir(parents=True)
    assert load(tmp_path).model.name == str(tmp_path / "some" / "model")


def test_paths_after_set_start_at_the_working_directory(tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    assert load(tmp_path, "data.source=other.csv").data.source == str(tmp_path / "here" / "other.csv")


def test_so_do_paths_inside_a_table_or_a_list_of_rewards(tmp_path, monkeypatch):
    (here := tmp_path / "here").mkdir()
    monkeypatch.chdir(here)
    settings = load(tmp_path, 'rewards=[{name="a", file="a.py"}]', 'data={source="b.csv", map="c.py:f"}')
    found = [settings.rewards[0].file, settings.data.source, settings.data.map]
    assert found == [str(here / name) for name in ("a.py", "b.csv", "c.py:f")]


def test_set_reads_toml_or_else_text(tmp_path):
    settings = load(
        tmp_path,
        "train.learning_rate=1e-3",
        "data.system=Be brief = good",
        "data.instruction=42",
        "rewards.brief.weight=.5",
        "curriculum.target=3",
        "rewards.cer=",
        "rewards.short.function=length",
    )
    assert (settings.train.learning_rate, settings.curriculum.target) == (1e-3, "3")
    assert (settings.data.system, settings.data.instruction) == ("Be brief = good", "42")
    assert [(reward.callee, reward.weight) for reward in settings.rewards] == [("brief", 0.5), ("length", 1)]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_toml_as_windows_saves_it(tmp_path, encoding):
    text = TOML.replace("[data]", '[data]\nsystem = "café"').replace("\n", "\r\n")
    assert load(tmp_path, text=text.encode(encoding)).data.system == "café"


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        (
            "train.lerning_rate=1",
            r"run\.toml: train\.lerning_rate: unknown setting\. The nearest is train\.learning_rate",
        ),
        ("train.beta=1", r"nearest is method\.beta"),
        ("method.num_generation=1", r"method\.num_generation: .* method\.num_generations"),
        ("trian.steps=1", "nearest is train"),
        ("trian.steps=", r"nearest is train\.steps"),
        ("rewards.brief.wieght=1", r"nearest is rewards\.brief\.weight"),
        ("rewards.breif.weight=1", "there are: cer, brief"),
        ("method.name=grop", "nearest is grpo"),
        ("train.steps=many", r"train\.steps: should be a valid integer, not 'many'"),
        ("train.steps=true", r"train\.steps"),
        ("train.learning_rate=nan", "finite"),
        ("method.num_generations=1", "greater than or equal to 2"),
        ("method.temperature=0", "greater than 0"),
        ("model.name=", r"model\.name: this setting is required"),
        ("method=", r"method\.name: this setting is required"),
        ("rewards=[]", "grpo needs one"),
        ("rewards.cer.function=exact", "nearest: 'exact_match'"),
        ("rewards.cer.function=regex", "needs a `pattern`"),
        ("rewards.cer.pattern=x", "applies to the built-in 'regex' only"),
        ("curriculum.success=other", "one of the rewards"),
        ("train=3", r"\[train\] table"),
        ("train.steps", "KEY=VALUE"),
    ],
)
def test_mistakes_name_the_key_and_the_remedy(tmp_path, assignment, message):
    with pytest.raises(InputError, match=message):
        load(tmp_path, assignment)


@pytest.mark.parametrize(
    ("text", "message"), [("[model\n", r"run\.toml: .*line 1"), ("format = 2\nnew = 1\n" + TOML, "Upgrade Tiller")]
)
def test_a_file_that_cannot_be_read(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        load(tmp_path, text=text)


def test_every_setting_has_help_and_both_labels():
    assert all(field.title and field.description and field.json_schema_extra["label_zh"] for field in FIELDS.values())


def test_the_reference_page_is_current():
    assert (CHECKOUT / "docs" / "settings.md").read_text(encoding="utf-8") == reference_page()


def test_one_of_a_rewards_arguments_can_be_set_alone():
    given = {"rewards.near.file": "near.py", "rewards.near.args": {"digits": 2}, "rewards.near.args.tolerance": 0.1}
    assert bare_settings(given).rewards[1].args == {"digits": 2, "tolerance": 0.1}


@pytest.mark.parametrize("every", [0, 1, 4, 5, 50])
def test_the_evaluations_still_to_come_are_counted(tmp_path, every):
    train = load(tmp_path, "train.steps=10", f"train.eval_every={every}").train
    for step in range(1, 13):
        assert train.evaluations_from(step) == sum(map(train.evaluates_after, range(step, 11)))


def test_the_default_learning_rate_follows_the_method_and_the_rank_unless_one_was_given():
    def rates(changes):
        swept = {"sweep": {"lora.rank": [16, 0], "method.name": ["grpo", "dpo", "sft"]}}
        return [arm.settings.train.learning_rate for arm in arms_of(bare_settings(changes | swept))]

    assert rates({}) == [3e-4, 1e-4, 3e-4, 1e-5, 1e-5, 1e-5]
    assert rates({"train.learning_rate": 3e-4}) == [3e-4] * 6
    assert (
        bare_settings().to_document()["train"]["learning_rate"] == 3e-4
    )  # A session goes on at the rate it began with.


@pytest.mark.parametrize(
    ("key", "value", "step"),
    [
        ("use_validation_file", False, "set data.holdout"),
        ("extra_columns", False, "data.columns.ignore"),
        ("thinking", "mlx-lm", "enable_thinking = true"),
        ("encoding", "western", "cp1252"),
    ],
)
def test_a_setting_that_was_removed_is_refused_with_what_to_write(key, value, step):
    with pytest.raises(InputError, match=f"data.{key}: .*{step}"):
        bare_settings({f"data.{key}": value})
