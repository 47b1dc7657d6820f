"""How often an image goes through the vision tower, and how large it is when it does."""

import traceback
from contextlib import closing, contextmanager

import pytest
from mlx_vlm.models import idefics3

from engine.core.control import Control
from engine.models.load import load_policy
from engine.settings.loading import load_settings
from engine.trainer import build_trainer
from tests.builders.text import bare_settings
from tests.builders.vision import TOKEN, write_vision_model, write_vision_project, writing

pytestmark = pytest.mark.usefixtures("small_sam")


@pytest.fixture
def counted(tmp_path, vision_model, monkeypatch):
    """A trainer on six images, two a step, and whether each pass through its tower was in training mode."""

    @contextmanager
    def start(changes):
        toml = write_vision_project(tmp_path, vision_model, {"method.beta": 0.0} | changes)
        with closing(build_trainer(load_settings(toml), Control())) as trainer:
            passes, call = [], idefics3.VisionModel.__call__

            def counting(tower, *given, **named):
                # Reading the tower's size builds its graph too, but never runs it.
                if not any(frame.name == "tower_size" for frame in traceback.extract_stack()):
                    passes.append(tower.training)
                return call(tower, *given, **named)

            monkeypatch.setattr(idefics3.VisionModel, "__call__", counting)
            yield trainer, passes

    return start


@pytest.mark.slow
def test_a_frozen_tower_sees_each_image_once_in_all(counted):
    with counted({"method.beta": 0.04, "method.num_iterations": 2}) as (trainer, passes):
        assert trainer.step(Control()).metrics["updates"] == 2
        assert passes == [False] * 2
        for _ in range(5):
            trainer.step(Control())
            trainer.evaluate(Control())
        assert passes == [False] * 8


def test_a_tower_that_trains_runs_once_to_sample_and_once_for_its_gradient(counted):
    with counted({"lora.vision": True}) as (trainer, passes):
        trainer.step(Control())
        assert passes == [False, False, True, True]


@pytest.mark.slow
def test_with_no_cache_a_step_still_reuses_its_own_features(counted):
    with counted({"train.image_cache_mb": 0}) as (trainer, passes):
        for _ in range(4):
            trainer.step(Control())
        assert (len(passes), trainer.policy.backend.feature_cache.size_bytes) == (8, 0)


def test_the_cache_stays_within_its_bound_and_drops_the_least_recently_used(counted):
    with counted({}) as (trainer, passes):
        cache, chat = trainer.policy.backend.feature_cache, trainer.policy.chat

        def look_at(text):
            cache.features_of(chat.encode("read.", [writing(text)]))

        look_at("a")
        bound = int(2.5 * cache.size_bytes)
        cache.limit_to(bound)
        for text in "bacab":
            look_at(text)
            assert cache.size_bytes <= bound
        assert len(passes) == len("abcb")


def test_a_group_decodes_as_one_batch_after_one_pass_over_its_prompt(counted, monkeypatch):
    with counted({"method.max_completion_length": 2, "data.image_splitting": False}) as (trainer, _):
        shapes, call = [], idefics3.LanguageModel.__call__

        def recording(model, inputs, **named):
            shapes.append(inputs.shape)
            return call(model, inputs, **named)

        monkeypatch.setattr(idefics3.LanguageModel, "__call__", recording)
        trainer.step(Control())
        prompt = shapes[0]
        assert prompt[0] == 1
        assert shapes == [prompt, prompt, (6, 1), prompt, (3, 2), prompt, (3, 2)]


def image_slots(model, image, changes):
    chat = load_policy(bare_settings({"model.name": str(model)} | changes), Control(), with_images=True).chat
    prompt = chat.encode("read.", [image]).token_ids
    assert prompt.count(TOKEN["<s>"]) == 1
    return prompt.count(TOKEN["<image>"]) + prompt.count(TOKEN["<|image_pad|>"])


@pytest.mark.slow
def test_splitting_can_be_turned_off(vision_model, tmp_path):
    page = writing("a", (400, 400))
    assert [image_slots(vision_model, page, {"data.image_splitting": each}) for each in (True, False)] == [20, 4]
    deepseek = write_vision_model(tmp_path, "deepseekocr")
    assert [image_slots(deepseek, page, {"data.image_splitting": each}) for each in (True, False)] == [49, 7]


@pytest.mark.slow
def test_a_processor_does_not_enlarge_an_image_past_the_limit(vision_model, tmp_path):
    small, limit = writing("a", (32, 32)), {"data.max_pixels": 1024}
    assert [image_slots(vision_model, small, each) for each in ({}, limit)] == [20, 4]
    qwen = write_vision_model(tmp_path, "qwen3_5")
    assert [image_slots(qwen, small, each) for each in ({}, limit)] == [4, 1]


def test_the_space_that_a_template_puts_before_a_reply_is_no_part_of_the_completion(vision_model):
    chat = load_policy(bare_settings({"model.name": str(vision_model)}), Control(), with_images=True).chat
    written = [TOKEN[token] for token in (" ", " ", "a", "<|end|>")]
    assert chat.decode(chat.encode("read."), written) == " a"
