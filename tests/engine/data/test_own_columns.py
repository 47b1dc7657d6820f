import pytest

from engine.core.errors import InputError
from engine.data.own_columns import unset_for_own_columns
from tests.builders.text import bare_settings, write_rows


def test_a_map_is_left_out_only_for_a_file_that_lacks_its_columns_and_has_usual_ones(tmp_path):
    (tmp_path / "recipe.py").write_text("def prepare(row):\n    return {'prompt': row['body']}\n")

    def unset(row):
        source = str(write_rows(tmp_path / "test.jsonl", [row]))
        settings = bare_settings({"data.source": source, "data.map": f"{tmp_path}/recipe.py:prepare"})
        return unset_for_own_columns(settings.data, settings.method, set())

    assert unset({"body": "a", "question": "b"}) == {}
    assert unset({"question": "b"}) == {"data.map": None}
    with pytest.raises(InputError, match="body"):
        unset({"other": "b"})
