import pytest

from engine.tokens.calls import CallReader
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
