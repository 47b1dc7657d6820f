import os

# Each test process has a core. More BLAS threads than cores spend their time waiting on each other.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

_LONG_FILES = ("tests/end_to_end/test_real_text.py", "tests/presets/test_presets.py", "tests/tui/repair/test_tools.py")


def pytest_collection_modifyitems(items):
    """A long file that starts last would leave the other process idle."""
    items.sort(key=lambda item: not item.nodeid.startswith(_LONG_FILES))
