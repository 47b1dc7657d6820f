"""Under any template, what is trained is the replies and nothing else, and no message is lost."""

import random
import re

import pytest

from tests.builders.templates import HABITS, chat_with, shown

TOOL = {"name": "tide", "description": "Runs tide.", "parameters": {"type": "object", "properties": {}}}
CALL = {"id": "k7q2m9x4p", "type": "function", "function": {"name": "tide", "arguments": '{"port": "Brest"}'}}
CHATML = "<|im_start|>user\nName a bird.<|im_end|>\n<|im_start|>assistant\n"


def user(text):
    return {"role": "user", "content": text}


def reply(text, **more):
    return {"role": "assistant", "content": text, **more}


def conversation(chance, takes_system):
    """Each text is a different word, so that it can be told whose it is. Some are padded, as in real data."""
    words = iter(chance.sample(range(100, 1000), 40))

    def text(kind):
        return chance.choice(["", " ", "\n"]) + f"{kind}{next(words)}" + chance.choice(["", " ", " assistant."])

    turns = [{"role": chance.choice(["system", "developer"]), "content": text("S")}] * chance.choice([0, takes_system])
    for _ in range(chance.randint(1, 4)):
        turns.append(user(text("U")))
        for _ in range(chance.choice([0, 0, 1, 2])):
            call = {"id": "k7q2m9x4p", "function": {"name": "tide", "arguments": {"port": f"C{next(words)}"}}}
            turns += [
                reply(None, tool_calls=[call]),
                {"role": chance.choice(["tool", "function"]), "content": text("T")},
            ]
        reasons = chance.choice([None, None, "stated", "inline"])
        said = f"<think>{text('R')}</think>" * (reasons == "inline") + text("A")
        turns.append(reply(said, reasoning_content=text("R") if reasons == "stated" else None))
    return turns[:-2] if turns[-2]["role"] != "user" and chance.random() < 0.3 else turns


@pytest.mark.parametrize("habit", HABITS)
def test_generated_conversations_train_on_their_replies_alone(tmp_path, habit):
    chat = chat_with(tmp_path, habit)
    closers = (*HABITS[habit][0], "<close>")
    for seed in range(40):
        turns = conversation(random.Random(seed), takes_system=habit != "no_system")
        text = shown(chat, tmp_path, {"messages": turns, "tools": [TOOL] * (seed % 2)})
        replies, trained = [turn for turn in turns if turn["role"] == "assistant"], re.findall("⟦(.*?)⟧", text, re.S)
        assert len(trained) == len(replies), (seed, text)
        for turn, span in zip(replies, trained, strict=True):
            assert re.findall(r"[ACSUT]\d{3}", span) == re.findall(r"[AC]\d{3}", str(turn)), (seed, text)
            assert span.endswith(closers), (seed, text)
            assert sum(map(span.count, closers)) == 1 or habit == "opens_think", (seed, text)
        wanted = re.findall(r"[ACSUT]\d{3}", str(turns)) + re.findall(r"R\d{3}", str(turns[-1]))
        assert all(text.count(word) == 1 for word in wanted), (seed, text)
        assert text.count("<think>") == text.count("</think>"), (seed, text)
        assert ("Runs tide." in text) == bool(seed % 2), (seed, text)
        assert "{'port'" not in text


@pytest.mark.parametrize(
    ("habit", "row", "expected"),
    [
        (
            "moves_system",
            {"system": "Be terse.", "messages": [user("Fruit?"), reply("Plum."), user("Tree?"), reply("Ash.")]},
            "[ASK]Fruit?[/ASK]⟦Plum.</s>⟧[ASK]Be terse. Tree?[/ASK]⟦Ash.</s>⟧",
        ),
        (
            "moves_system",
            {"messages": [user("a"), reply("a"), user("a"), reply("a")]},
            "[ASK]a[/ASK]⟦a</s>⟧[ASK]a[/ASK]⟦a</s>⟧",
        ),
        (
            "moves_system",
            {"system": "Call.", "messages": [user("Tide?"), reply(None, tool_calls=[CALL])]},
            '[ASK]Call. Tide?[/ASK]⟦[CALLS][{"name": "tide", "arguments": {"port": "Brest"}}]</s>⟧',
        ),
        (
            "opens_think",
            {"messages": [user("91?"), reply("No.", reasoning_content="7 times 13.")]},
            "<U>91?<A><think>\n⟦7 times 13.\n</think>\n\nNo.<END>⟧",
        ),
        ("opens_think", {"prompt": "91?", "completion": "No."}, "<U>91?<A><think>\n⟦\n</think>\n\nNo.<END>⟧"),
        *(
            (
                "opens_think",
                {"prompt": "?", "completion": f"{tag}So.</think>42"},
                "<U>?<A><think>\n⟦So.</think>42<END>⟧",
            )
            for tag in ("<think>", "<think>\n", " <think> ", "")
        ),
        (
            "empty_think",
            {"prompt": "?", "completion": "<think>So.</think>42"},
            "<|im_start|>user\n?<|im_end|>\n<|im_start|>assistant\n⟦<think>\nSo.\n</think>\n\n42<|im_end|>⟧",
        ),
        (
            "own_closers",
            {"messages": [user("Hi."), reply("Hi."), user("Bye."), reply("Bye.")]},
            "<open>user:Hi.<close><open>assistant:⟦Hi.<close>⟧<open>user:Bye.<close><open>assistant:⟦Bye.<done>⟧",
        ),
        (
            "moves_system",
            {"messages": [user("?"), reply("16", weight=0), user("!"), reply("1", weight=2), user("."), reply("17")]},
            "[ASK]?[/ASK]16</s>[ASK]![/ASK]⟦1</s>⟧×2[ASK].[/ASK]⟦17</s>⟧",
        ),
        ("drops_roles", {"prompt": CHATML, "completion": "Wren.<|im_end|>\n"}, f"{CHATML}⟦Wren.<|im_end|>⟧"),
        ("drops_roles", {"prompt": CHATML, "completion": "Wren."}, f"{CHATML}⟦Wren.<|im_end|>⟧"),
        ("drops_roles", {"prompt": "Name a bird.", "completion": "Wren.<|im_end|>"}, f"{CHATML}⟦Wren.<|im_end|>⟧"),
        (
            "moves_system",
            {"prompt": [user("Bird?"), reply("It is a")], "completion": " wren."},
            "[ASK]Bird?[/ASK]It is a⟦ wren.</s>⟧",
        ),
    ],
)
def test_a_row_comes_out_as_it_was_meant(tmp_path, habit, row, expected):
    assert shown(chat_with(tmp_path, habit), tmp_path, row) == expected


@pytest.mark.parametrize(
    ("asking", "expected"),
    [("</think>", "<U>?<A>⟦<think>So.</think>42<END>⟧"), ("<mode>", "<U>?<A><mode>⟦<think>So.</think>42<END>⟧")],
)
def test_a_tag_that_only_asks_for_a_reply_takes_nothing_from_it(tmp_path, asking, expected):
    turn = "{{ '<U>' + m.content if m.role == 'user' else '<A>' + m.content + '<END>' }}"
    template = "{% for m in messages %}" + turn + "{% endfor %}{{ '<A>" + asking + "' if add_generation_prompt }}"
    chat = chat_with(tmp_path, "opens_think", template)
    assert shown(chat, tmp_path, {"prompt": "?", "completion": "<think>So.</think>42"}) == expected


def test_sampling_continues_a_prefill(tmp_path):
    chat, row = chat_with(tmp_path, "opens_think"), {"prompt": [user("10?"), reply("<think>First,")], "answer": "10"}
    assert shown(chat, tmp_path, row, "grpo") == "<U>10?<A><think>\nFirst,"
    assert shown(chat, tmp_path, {"messages": row["prompt"], "answer": "10"}, "grpo") == "<U>10?<A><think>\n"


def test_a_pair_with_no_prompt_goes_on_from_the_words_that_both_begin_with(tmp_path):
    row = {"chosen": "Human: Egg?\nAssistant: Simmer it.", "rejected": "Human: Egg?\nAssistant: Sit on it."}
    assert shown(chat_with(tmp_path, "moves_system"), tmp_path, row, "dpo").split("\n--\n") == [
        "Human: Egg?\nAssistant:⟦ Simmer it.</s>⟧",
        "Human: Egg?\nAssistant:⟦ Sit on it.</s>⟧",
    ]


def test_the_older_openai_form_of_a_call_is_the_same_as_the_newer(tmp_path):
    chat, result = chat_with(tmp_path, "drops_roles"), {"name": "tide", "content": "14:05"}
    older = [user("?"), reply(None, function_call=CALL["function"]), result | {"role": "function"}, reply("Two.")]
    newer = [user("?"), reply(None, tool_calls=[CALL]), result | {"role": "tool"}, reply("Two.")]
    text = shown(chat, tmp_path, {"messages": older, "functions": [TOOL]})
    assert text == shown(chat, tmp_path, {"messages": newer, "tools": [TOOL]})
    assert all(part in text for part in ("Runs tide.", "Brest", "14:05"))


@pytest.mark.parametrize(
    ("habit", "template", "row", "cause"),
    [
        (
            "drops_roles",
            None,
            {"messages": [user("?"), {"role": "critic", "content": "No."}, reply("!")]},
            r"leaves out the text of its message 2 \(critic\)",
        ),
        (
            "own_closers",
            None,
            {"messages": [user("?"), reply(None, tool_calls=[CALL, {"name": "wind"}])]},
            "leaves out a tool call of its message 2",
        ),
        (
            "moves_system",
            None,
            {"messages": [user("?"), reply("Let me look.", tool_calls=[CALL])]},
            "leaves out the text of its message 2",
        ),
        (
            "moves_system",
            "{% for m in messages | reverse %}{{ m.content }}</s>{% endfor %}",
            {"messages": [user("?"), reply("!")]},
            "mixes its message 2",
        ),
        (
            "drops_roles",
            None,
            {"system": "Hi.", "prompt": CHATML, "completion": "!"},
            "already holds the chat template",
        ),
    ],
)
def test_a_row_that_comes_out_wrong_is_refused_with_its_cause(tmp_path, habit, template, row, cause):
    with pytest.raises(ValueError, match=cause):
        shown(chat_with(tmp_path, habit, template), tmp_path, row)
