from importlib import import_module

import pytest

from engine.tokens.between_turns import between_turns
from engine.tokens.calls import CallReader, parse_as_written
from tests.builders.episodes import call
from tests.builders.templates import chat_with

PARAMETERS = {"type": "object", "properties": {"a": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": PARAMETERS}}]
CALLED = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}


def read(chat, text, tools=TOOLS):
    return CallReader(chat, tools).read(text, chat.tokens_going_on(text))


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    return chat_with(tmp_path_factory.mktemp("chat"), "no_system")


def test_calls_leave_the_text_around_them(chat):
    message, unparsed = read(chat, f"Two sums.\n{call('add', a=1)}\n{call('add', a=1).removesuffix('</tool_call>')}")
    assert (message, unparsed) == ({"role": "assistant", "content": "Two sums.", "tool_calls": [CALLED] * 2}, [])


@pytest.mark.parametrize("text", [f"<think>{call('add', a=1)}</think>No.", f"<think>{call('add', a=1)}", " plain "])
def test_a_thought_is_no_call(chat, text):
    assert read(chat, text) == ({"role": "assistant", "content": text}, [])


def test_without_tools_nothing_is_a_call(chat):
    assert "tool_calls" not in read(chat, call("add", a=1), tools=[]).message


@pytest.mark.parametrize(
    "inner",
    [
        *("", "{", "[]", "3", '{"arguments": {}}', '{"name": "add", "arguments": [1]}', "[" * 5000),
        *('{"name": "add", "arguments": {"a": NaN}}', '{"name": "add", "arguments": {"a": "\\ud800"}}'),
    ],
    ids=range(9),
)
def test_a_call_that_does_not_parse_stays_in_the_text(chat, inner):
    message, unparsed = read(chat, text := f"<tool_call>{inner}</tool_call>")
    assert (message, len(unparsed)) == ({"role": "assistant", "content": text}, 1)


def test_mlx_lms_parser_reads_its_own_families(tmp_path):
    template = (
        "{% for m in messages %}{{ m.content }}{% for c in m.tool_calls or [] %}<tool_call>\n<function="
        "{{ c.function.name }}>{% endfor %}</turn>{% endfor %}"
    )
    text = "<tool_call>\n<function=add>\n<parameter=a>\n1\n</parameter>\n</function>\n</tool_call>"
    assert read(chat_with(tmp_path, "no_system", template), text).message["tool_calls"] == [CALLED]


XML = {
    "qwen3_coder": "\n<function=f>\n<parameter=a>\n{}\n</parameter>\n</function>\n",
    "minimax_m2": '<invoke name="f"><parameter name="a">{}</parameter></invoke>',
    "minicpm5": '"f"><param name="a"><![CDATA[{}]]></param>',
    "glm47": "f<arg_key>a</arg_key><arg_value>{}</arg_value>",
    "longcat": "f<longcat_arg_key>a</longcat_arg_key><longcat_arg_value>{}</longcat_arg_value>",
    "muse_spark": '<atem:invoke name="f"><atem:parameter name="a">{}</atem:parameter></atem:invoke>',
}


def parsed_xml(family, text, schema):
    tools = [{"function": {"name": "f", "parameters": {"properties": {"a": schema}}}}]
    parse = import_module(f"mlx_lm.tool_parsers.{family}").parse_tool_call
    return [each["arguments"]["a"] for each in parse_as_written(parse, text, tools)]


@pytest.mark.parametrize("family", XML)
def test_values_in_xml_arrive_as_written_in_the_type_of_their_hint(family):
    cases = [
        ("9400111899223197421", {"type": "integer"}, 9400111899223197421),
        ("1e3", {"type": "integer"}, 1000),
        ("2", {"type": "number"}, 2.0),
        ("True", {"type": "boolean"}, True),
        ("['a', None]", {"type": "array"}, ["a", None]),
        *((text, {"type": "string"}, text) for text in ("Null", "null", "007", '"a"', "    x = 1\n", "")),
        ("Null", {"type": "string", "nullable": True}, "Null"),
        ("None", {"type": "integer", "nullable": True}, None),
        ("7", {"type": ["integer", "string"]}, 7),
        ("007", {"type": ["integer", "string"]}, "007"),
    ]
    for text, schema, value in cases:
        assert repr(parsed_xml(family, XML[family].format(text), schema)) == repr([value])
    for text, kind in (("maybe", "boolean"), ("2.5", "integer")):
        with pytest.raises(ValueError, match=f"'a' must be of type {kind}"):
            parsed_xml(family, XML[family].format(text), {"type": kind})


def test_two_functions_in_one_pair_of_tags_are_two_calls():
    text = "".join(map(XML["qwen3_coder"].format, "12"))
    assert parsed_xml("qwen3_coder", text, {"type": "integer"}) == [1, 2]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    template = (
        "{% for m in messages %}<turn>{{ m.role }}:{% if m.tool_calls %}{% if m.tool_calls | length > 1 %}"
        "{{ raise_exception('One call at most.') }}{% endif %}{{ m.tool_calls[0].function | tojson }}"
        "{% else %}{{ m.content }}{% endif %}</turn>{% endfor %}"
        "{% if add_generation_prompt %}<turn>assistant:{% endif %}"
    )
    return chat_with(tmp_path_factory.mktemp("llama"), "no_system", template)


JSON = '{"name": "add", "parameters": {"a": 1}}'


@pytest.mark.parametrize(
    ("text", "count"),
    [
        (f"<|python_tag|>{JSON}", 1),
        (f"So.<|python_tag|>{JSON}<|eom_id|>", 1),
        (f"<|python_tag|>{JSON}; {JSON}", 2),
        (f"{JSON}\n{JSON}", 2),
        (f"[{JSON}, {JSON}]", 2),
        ("<|python_tag|>add.call(a=1)", 1),
        ('<function=add>{"a": 1}</function><function=add>{"a": 1}</function>', 2),
        ("[add(a=1), add(a=1)]", 2),
        ("[sum(a) for a in b]", 0),
    ],
)
def test_each_of_llamas_forms_is_read(llama, text, count):
    message, unparsed = read(llama, text)
    assert (message.get("tool_calls", []), unparsed) == ([CALLED] * count, [])


def test_code_after_the_python_tag_counts_as_unparsed(llama):
    assert len(read(llama, "<|python_tag|>x = 6 * 7").unparsed) == 1


def test_a_template_of_one_call_a_turn_takes_the_results_of_two(llama):
    replies = [{"role": "tool", "name": "add", "content": text} for text in "12"]
    seen = llama.as_seen(between_turns(llama, replies, True).token_ids)
    assert seen == "<turn>tool:1</turn><turn>tool:2</turn><turn>assistant:"


def test_transformers_parser_reads_a_tokenizer_that_brings_a_response_template(tmp_path):
    chat = chat_with(tmp_path, "own_closers")
    calls = {"open": "DO", "close": ";", "repeats": True, "content": "json"}
    calls["transform"] = {"type": "function", "function": "{content}"}
    chat.tokenizer.response_template = {
        "start_anchor": "<open>assistant:",
        "fields": {"content": {"close": "<done>", "content": "text"}, "tool_calls": calls},
    }
    message = read(chat, 'So. DO{"name": "add", "arguments": {"a": 1}};').message
    assert message == {"role": "assistant", "content": "So.", "tool_calls": [CALLED]}


def test_json_that_names_no_tool_is_an_answer_where_calls_have_no_tag(tmp_path):
    assert read(chat_with(tmp_path, "own_closers"), '{"sum": 3}') == (
        {"role": "assistant", "content": '{"sum": 3}'},
        [],
    )
