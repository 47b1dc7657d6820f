import shlex

import pytest

from engine.core.control import Control
from engine.core.errors import InputError
from engine.core.records import Group, Rollout
from sessions.rollouts.query_words import parse_query
from sessions.rollouts.search import search

CASES = [
    ("--search BB", "BB", "1-0-1 2-0-1"),
    ("--search 'say B'", "say B", "2-0-0 2-0-1 2-0-2"),
    ("""--search '"é" 你'""", 'É" 你', "1-1-0 1-1-1 1-1-2"),
    ("--search 你好", "你好", "1-1-0 1-1-1 1-1-2"),
    ("--search É", "É", "1-1-0 1-1-1 1-1-2"),
    ("--search TEX…", "TEX…", "2-0-2"),
    ("--search reward_version", "reward_version", ""),
    ("--regex '^c+$' --steps 1-2", "/^c+$/ step:-2", "1-0-2"),
    ("--regex 'd$' --search 'Say c'", '"Say c" /d$/', "3-0-1"),
    ("--regex 'longx? te{1,2}x*'", "/longx? te{1,2}x*/", "2-0-2"),
    ("--regex 'zzz|cd'", "/zzz|cd/", "3-0-1"),
    ("--bucket y --not-tied", "bucket:y not:tied", "3-0-0 3-0-1 3-0-2"),
    ("--tied", "is:tied", "1-1-0 1-1-1 1-1-2"),
    ("--cut", "is:cut", "2-0-2"),
    ("--min-reward 2 --max-reward 2 --step 2", "reward:>1 reward:<3 step:2", "2-0-1 2-1-0 2-1-1"),
    ("--same-prompt 2-1-0 --max-reward 1", "same:2-1 reward:1", "1-0-0 2-1-2"),
    ("--sort -reward --min-reward 3", "sort:-reward reward:>=3", "2-0-2 1-0-1 3-0-2"),
    ("--sort advantage --steps 3-", "sort:advantage step:3-", "3-0-0 3-0-1 3-0-2"),
    ("--sort -step --search cc", "sort:-step cc", "3-0-2 1-0-2"),
]


@pytest.mark.parametrize(("flags", "typed", "expected"), CASES)
@pytest.mark.parametrize("block", [64, 1 << 18])
def test_flags_and_a_typed_query_find_the_same(tiller, written, monkeypatch, block, flags, typed, expected):
    monkeypatch.setattr("sessions.store.logs._SEARCH_BLOCK", block)
    assert [row["id"] for row in tiller.json("rollouts", "run", *shlex.split(flags))] == expected.split()
    hits = search(written, parse_query(typed), Control())
    assert [f"{hit.group.step}-{hit.group.group}-{hit.index}" for hit in hits] == expected.split()


def test_a_limit_keeps_the_first_of_the_order_and_a_torn_line_is_not_read(tiller, written):
    with written.rollouts.path.open("ab") as log:
        log.write(b'{"step":4,"group":0,"prompt":"bbbbbbbbbbbbb')
    assert [row["id"] for row in tiller.json("rollouts", "run", "--sort", "-length", "--limit", 2)] == [
        "2-0-2",
        "1-0-1",
    ]
    assert tiller("rollouts", "run", "--search", "bb", "--limit", 1).stdout.splitlines()[1].endswith("| bbb")
    assert len(tiller.json("rollouts", "run", "--search", "bb")) == 2


@pytest.mark.parametrize("answer", [float("nan"), "\ud800", 10**30])
def test_a_sort_reads_what_strict_json_refuses_and_puts_the_unscored_last(written, answer):
    rollouts = [Rollout("new", [5], [-1.0], "stop", reward=reward) for reward in (None, 0.25, 0.5)]
    written.rollouts.append([Group(4, 0, "Say d.", answer, None, {}, rollouts).to_json()])
    for sort, expected in (("reward", [1, 2, 0]), ("-reward", [2, 1, 0])):
        assert [hit.index for hit in search(written, parse_query(f"new sort:{sort}"), Control())] == expected


@pytest.mark.parametrize("typed", ["/(/", "step:x", "reward:high", "is:good", "sort:colour", "same:9-0", "same:x"])
def test_a_mistaken_query_says_what_to_write(written, typed):
    with pytest.raises(InputError, match=r"write|give|regular expression|has no group"):
        list(search(written, parse_query(typed), Control()))


@pytest.mark.parametrize(
    ("query", "completions"),
    [
        ("adv:>1.3", ["long tex…"]),
        ("adv:<-1.3 step:2", ["A"]),
        ("vowels:>2 vowels:<9", ["bbb", "ccc"]),
        ("tokens:9", ["long tex…"]),
        ("say in:completion", []),
        ('"tex…" Answer:', []),
    ],
)
def test_any_figure_filters(tiller, written, query, completions):
    assert [row["completion"] for row in tiller.json("rollouts", written.folder, "--where", query)] == completions


@pytest.mark.parametrize(
    ("query", "said"),
    [
        ("vowel:>1", "nearest: vowels"),
        ("bucket:2+3", "Its buckets are"),
        ("http://a", '"quotes"'),
        ("in:prompt", "in:completion"),
    ],
)
def test_a_filter_that_could_match_nothing_is_refused(tiller, written, query, said):
    assert said in tiller("rollouts", written.folder, "--where", query, status=2).output
