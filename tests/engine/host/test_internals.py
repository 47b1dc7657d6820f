"""The private names that Tiller uses are still where it expects them, and are used nowhere else."""

import ast
import inspect
import tomllib
from importlib import import_module

import pytest
from mlx_lm.models import llama
from mlx_lm.utils import load_tokenizer

from engine.host import internals
from tests.builders.text import CHECKOUT


def test_a_config_gives_its_classes():
    assert internals.text_model_classes({"model_type": "llama"}) == (llama.Model, llama.ModelArgs)


def test_a_template_renders_without_the_wrapper(chat_model):
    render = internals.template_renderer(load_tokenizer(chat_model))
    assert render([{"role": "user", "content": "hi"}], add_generation_prompt=True) == "<s>u:hi<|end|>a:"


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_5", "glm_ocr"])
def test_these_models_still_remember_positions_by_those_names(family):
    source = inspect.getsource(import_module(f"mlx_vlm.models.{family}.language"))
    assert all(f"self.{name}" in source for name in internals.REMEMBERED_POSITIONS)


@pytest.mark.parametrize(("module", "name"), internals.GATED_DELTA_RULES.items())
def test_the_gated_delta_rule_is_looked_up_by_that_name_with_those_arguments(module, name):
    module = import_module(module)
    assert name in module.gated_delta_update.__code__.co_names
    assert list(inspect.signature(getattr(module, name)).parameters)[:7] == [
        "q",
        "k",
        "v",
        "g",
        "beta",
        "state",
        "mask",
    ]


@pytest.mark.parametrize("module", internals.TEMPLATE_CLOCKS)
def test_templates_read_the_clock_by_that_name(module):
    assert "return datetime.now().strftime(" in inspect.getsource(import_module(module))


def test_no_other_module_reaches_for_a_private_name():
    for path in set((CHECKOUT / "engine").rglob("*.py")) - {CHECKOUT / "engine" / "host" / "internals.py"}:
        if "mlx" not in (source := path.read_text()):
            continue
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("mlx"):
                assert not any(alias.name.startswith("_") for alias in node.names), path
            if isinstance(node, ast.Attribute) and node.attr[0] == "_" and node.attr[:2] != "__":
                is_of_a_named_tuple = node.attr in ("_replace", "_asdict", "_fields")
                assert ast.unparse(node.value) in ("self", "super()", "os") or is_of_a_named_tuple, path


def test_every_dependency_has_an_upper_bound():
    dependencies = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert [each for each in dependencies if "<" not in each] == []
    assert any(each.startswith("transformers") for each in dependencies)
