from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from engine.host.patching import wrapped


def adding(letter):
    return lambda usual, text: usual(text) + letter


def test_wrappers_nest_and_are_gone_after_a_failure():
    library = type("Library", (), {"shout": str.upper})
    with pytest.raises(TypeError), wrapped(library, "shout", adding("1")), wrapped(library, "shout", adding("2")):  # noqa: PT012
        assert library.shout("a") == "A12"
        library.shout(None)
    assert library.shout is str.upper


def test_a_thread_that_finishes_first_leaves_anothers_wrapper_in_place():
    library, first, second = type("Library", (), {"shout": str.upper}), ExitStack(), ExitStack()
    with ThreadPoolExecutor(1) as other:
        first.enter_context(wrapped(library, "shout", adding("1")))
        assert other.submit(library.shout, "a").result() == "A"
        other.submit(second.enter_context, wrapped(library, "shout", adding("2"))).result()
        assert (library.shout("a"), other.submit(library.shout, "a").result()) == ("A1", "A2")
        first.close()
        assert (library.shout("a"), other.submit(library.shout, "a").result()) == ("A", "A2")
        other.submit(second.close).result()
    assert library.shout is str.upper
