import pytest

from engine.core.errors import InputError
from sessions.store.reward_code import collect, read_folder, write_folder


def test_a_reward_file_brings_its_local_imports_and_no_others(tmp_path):
    needed = {
        "main.py": "import os, near\ndef f():\n    from package.inner import name\n",
        "near.py": "import main\n",
        "package/__init__.py": "",
        "package/inner.py": "from . import sibling\n",
        "package/sibling.py": "# caf\udce9\r\n",
        "words.txt": "a\n",
    }
    write_folder(tmp_path, needed | {"unused.py": "", "package/unused.py": "", ".env": "TOKEN=1"})
    assert collect(tmp_path / "main.py", ["*.txt"]) == needed
    assert (tmp_path / "package" / "sibling.py").read_bytes() == b"# caf\xe9\r\n"


def test_nothing_is_written_outside_the_folder(tmp_path):
    with pytest.raises(InputError, match="not inside"):
        write_folder(tmp_path / "inner", {"../out.py": ""})
    assert read_folder(tmp_path) == {}


def test_what_finder_and_python_leave_in_a_folder_is_no_part_of_the_code(tmp_path):
    code = {"main.py": "", "lists/words.txt": "a\n"}
    write_folder(tmp_path, code | {"lists/.DS_Store": "\0", "lists/._words.txt": "\0", "lists/__pycache__/a.pyc": "\0"})
    assert collect(tmp_path / "main.py", ["lists/**/*"]) == read_folder(tmp_path) == code
