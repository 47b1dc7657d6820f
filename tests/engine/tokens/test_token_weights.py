"""`loss_scale`, and how tool calls are written for the model."""

import json
from itertools import groupby
from types import SimpleNamespace

import pytest

from engine.core.control import Control
from engine.core.errors import InputError
from engine.data.rows.shapes import Example, Response
from engine.methods.sft import Sft
from engine.tokens.chat import Chat
from engine.tokens.sequences import encode_responses, modifier_weights
from tests.builders.text import bare_settings, write_model

CALL = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "add", "arguments": {}}}]}
TOOLS = [{"type": "function", "function": {"name": "add"}}]


def turns(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


def stretches(pieces, weights):
    runs = groupby(zip(pieces, weights, strict=True), key=lambda pair: pair[1])
    return [("".join(piece for piece, _ in run), weight) for weight, run in runs]


def weighed(chat, messages, base="default", tools=()):
    """The last message is the response. Alone, it is plain text."""
    example = Example(messages[:-1], None, None, {}, responses=(Response(messages[-1:]),), tools=list(tools))
    examples = SimpleNamespace(conversation=lambda example, response: [*example.prompt, *response])
    [sequence] = encode_responses(chat, examples, example, [], Sft(name="sft", loss_scale=base))
    return stretches(chat.pieces(sequence.prompt.token_ids + sequence.reply), sequence.weights)


@pytest.fixture
def chat(chat_model):
    return Chat(chat_model, {}, bare_settings())


@pytest.mark.parametrize(
    ("base", "expected"),
    [
        ("default", [("<s>u:q<|end|>a:", 0), ("b<|end|>", 1), ("u:r<|end|>a:", 0), ("c<|end|>", 1)]),
        ("last_round", [("<s>u:q<|end|>a:b<|end|>u:r<|end|>a:", 0), ("c<|end|>", 1)]),
        ("all", [("<s>", 0), ("u:q<|end|>a:b<|end|>u:r<|end|>a:c<|end|>", 1)]),
    ],
)
def test_bases(chat, base, expected):
    assert weighed(chat, turns("q", "b", "r", "c"), base) == expected


def test_plain_text_trains_whole_with_an_end_token(chat):
    assert weighed(chat, [{"role": "assistant", "content": "once."}]) == [("<s>", 0), ("once.</s>", 1)]


@pytest.mark.parametrize(
    ("modifiers", "expected"),
    [
        ("ignore_empty_think", [("<think>\n\n</think>\n\n", 0), ("Yes.", 1)]),
        ("ignore_empty_think", [("<think>Hm.</think><think></think>", 1)]),
        ("hermes", [("So ", 1), ("<tool_call>\n{}\n</tool_call>", 2), (" and ", 1), ("<tool_call></tool_call>", 2)]),
        (
            "react",
            [
                ("Thought: hm\n", 1),
                ("Action: add\nAction Input: 1\nObservation:", 2),
                (" 2\n", 0),
                ("Final Answer: 2", 1),
            ],
        ),
        ("ignore_empty_think+hermes", [("<think></think>", 0), ("<tool_call></tool_call>", 2)]),
    ],
)
def test_modifiers(modifiers, expected):
    characters = list("".join(text for text, _ in expected))
    assert stretches(characters, modifier_weights(characters, modifiers.split("+"))) == expected


def test_a_think_tag_that_the_template_opened_counts_as_the_start():
    assert modifier_weights(["\n", "</think>", " Yes"], ["ignore_empty_think"], "<think>") == [0, 0, 1]


@pytest.mark.parametrize("written", ["last", "all+all", "hermes+all", "default+hermes+hermes", ""])
def test_a_loss_scale_with_no_meaning_is_refused(written):
    with pytest.raises(InputError, match=r"method\.loss_scale: write one of default, response, last_round, all"):
        bare_settings({"method.name": "sft", "method.loss_scale": written})


def test_modifiers_alone_keep_the_methods_base():
    methods = [bare_settings({"method.name": name, "method.loss_scale": "hermes"}).method for name in ("sft", "dpo")]
    assert [method.loss_base for method in methods] == ["default", "response"]


def test_weights_reach_the_loss(build_method):
    reply = "observation:ab"
    rows, changes = [{"messages": turns("q", reply, "r", "c")}], {"data.holdout": 0, "train.batch_size": 1}
    last, every = (
        build_method("sft", changes | {"method.loss_scale": base}, rows).step(Control()).metrics["loss"]
        for base in ("last_round", "default")
    )
    first = build_method("sft", changes, [{"messages": turns("q", reply)}]).step(Control()).metrics["loss"]
    assert every == pytest.approx((first * (len(reply) + 1) + last * 2) / (len(reply) + 3), abs=1e-4)


def test_a_template_that_knows_no_tools_gets_them_as_text(chat):
    text = chat._render([*turns("q"), CALL, {"role": "tool", "content": "2"}], False, tools=TOOLS)
    system, rest = text.split("<|end|>", 1)
    assert system.endswith('\n{"name": "add"}')
    assert rest == (
        'u:q<|end|>a:<tool_call>\n{"name": "add", "arguments": {}}\n</tool_call><|end|>'
        "u:<tool_response>\n2\n</tool_response><|end|>"
    )


def test_a_template_that_knows_tools_writes_them_itself(tmp_path):
    path = write_model(tmp_path) / "tokenizer_config.json"
    template = (
        "{% for t in tools or [] %}{{ t.function.name }}?{% endfor %}{% for m in messages %}{{ m.role[0] }}:"
        "{{ m.content }}{% for c in m.tool_calls or [] %}+{{ c.function.name }}{% endfor %}<|end|>\n{% endfor %}"
        "{% if add_generation_prompt %}a:{% endif %}"
    )
    path.write_text(json.dumps(json.loads(path.read_text()) | {"chat_template": template}))
    chat = Chat(tmp_path, {}, bare_settings())
    assert weighed(chat, [*turns("q"), CALL], tools=TOOLS) == [("add?u:q<|end|>\na:", 0), ("+add<|end|>", 1)]


def test_dpo_trains_every_reply_of_a_response_and_none_of_the_prompts(chat):
    turns = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate("qbrcsd")]
    example = Example(turns[:3], None, None, {}, responses=(Response(turns[3:]),))
    examples = SimpleNamespace(conversation=lambda example, response: [*example.prompt, *response])
    [sequence] = encode_responses(chat, examples, example, [], bare_settings({"method.name": "dpo"}).method)
    weighted = stretches(chat.pieces(sequence.prompt.token_ids + sequence.reply), sequence.weights)
    assert [text for text, weight in weighted if weight] == ["c<|end|>", "d<|end|>"]
