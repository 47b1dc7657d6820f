import re
from collections import Counter

import pytest

from engine.general.prompts import check_items, is_repeating, replay_prompts

ITEMS = {item.prompt: item for item in check_items()}
FRANCE, SUM, CHINA = "What is the capital of France?", "What is 7 + 6?", "中国的首都是哪里？"
AGE = "Give only a JSON object in which the key age has the value 30."


def test_the_check_has_every_kind():
    kinds = Counter(item.kind for item in ITEMS.values())
    assert kinds == {"facts": 70, "sums": 35, "instructions": 43, "formats": 20, "chinese": 32}


def test_every_answer_passes_and_no_echo_or_list_of_guesses_does():
    for item in ITEMS.values():
        assert all(map(item.accepts, item.answers)), item.prompt
        right = item.answers[0]
        guesses = [f"{right}, plum, Lyon", f"plum\nLyon\n{right}", f"{right} or plum", f"plum or {right}"]
        for reply in ["", item.prompt, f"You asked: {item.prompt}", *guesses, " ".join([right] * 12)]:
            assert not item.accepts(reply), (item.prompt, reply)


@pytest.mark.parametrize(
    ("prompt", "reply", "is_right"),
    [
        (FRANCE, "The capital of France is **Paris**.", True),
        (FRANCE, "Paris. It is a little smaller than its rival London.", True),
        (FRANCE, "Paris is the capital. It has museums, parks, and cafés.", True),
        (FRANCE, "It could be Paris, Lyon, Nice.", False),
        (FRANCE, "It is London, not Paris.", False),
        (FRANCE, "Paris London", False),
        (FRANCE, "The answer is Paris. The answer is Rome.", False),
        (FRANCE, "Parisian", False),
        (SUM, "7 + 6 = 13.", True),
        (SUM, "13 (thirteen)", True),
        (SUM, "Seven plus six is thirteen.", True),
        (SUM, "130", False),
        (SUM, "13.5", False),
        (SUM, "-13", False),
        (SUM, "11 12 13 14", False),
        (SUM, "13 14", False),
        (CHINA, "中国的首都是北京。", True),
        (CHINA, "北京，上海", False),
        (CHINA, "北京还是天津", False),
        ("4+5等于几？", "4加5等于9。", True),
        ("4+5等于几？", "四加五等于九。", True),
        ("4+5等于几？", "十九", False),
        ("Write the word hello in capital letters.", "Hello", False),
        ("Write one line of Python that prints hi.", '```python\nprint("hi")\n```', True),
        (AGE, 'Here is the object:\n```json\n{\n  "age": 30\n}\n```', True),
        (AGE, '{"name": "John", "age": 30}', False),
        ("Answer only yes or no: is ice cold?", "Yes.", True),
        ("Answer only yes or no: is ice cold?", "Yes or no: yes", False),
    ],
)
def test_a_reply_is_read_as_models_write_it(prompt, reply, is_right):
    assert ITEMS[prompt].accepts(reply) == is_right


def test_a_loop_is_repeating_and_a_table_is_not():
    assert all(map(is_repeating, ["the the the the the", "收到" * 9, "User Name: ****\n\n" * 3, "?" * 20]))
    assert not any(map(is_repeating, ["go go go", "| a | b |\n|--------|--------|", "1000000", f"if x:\n{' ' * 40}y"]))


def test_no_replayed_prompt_asks_what_the_check_does():
    small = set("a an the is are of in to what which who how many does do and it this".split())  # noqa: SIM905

    def words(text):
        return set(re.findall(r"[a-z]+|\d+|[^\W\d]|[-+*/]", text.lower())) - small

    replayed = [words(each) for each in replay_prompts()]
    assert len(set(replay_prompts())) == len(replayed) > 150
    for prompt in ITEMS:
        own = words(prompt)
        assert not [each for each in replayed if own <= each or len(own & each) > 0.6 * len(own | each)], prompt
