import pytest

from tests.repair_builders import written_session


@pytest.fixture
def written(tmp_path, chat_model):
    return written_session(tmp_path / "project", chat_model)
