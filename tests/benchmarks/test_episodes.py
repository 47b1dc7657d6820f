from contextlib import closing

import pytest

from benchmarks.episodes import is_read_once, tokens_read, trainer_with_tool, write_model


@pytest.mark.slow
def test_a_batch_of_episodes_that_call_a_tool_is_read_once(tmp_path):
    write_model(tmp_path / "model")
    with closing(trainer_with_tool(tmp_path, 0)) as trainer:
        held, read = tokens_read(trainer)
    assert held["replies"] > 0
    assert is_read_once(held, read)
