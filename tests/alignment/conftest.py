from contextlib import ExitStack, closing

import pytest

from engine.settings.loading import load_settings
from engine.trainer import Control, build_trainer
from tests.alignment_builders import write_method_project


@pytest.fixture
def build(tmp_path, chat_model):
    with ExitStack() as stack:

        def building(name, changes=None, rows=None, model=chat_model):
            settings = load_settings(write_method_project(tmp_path, model, name, changes, rows))
            return stack.enter_context(closing(build_trainer(settings, Control())))

        yield building
