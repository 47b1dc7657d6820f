CALL = {"type": "function", "function": {"name": "calculator", "arguments": {"expression": "52 * 18"}}}
EXAMPLE = [
    {"role": "user", "content": "What is 52 * 18?"},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "name": "calculator", "content": "936"},
    {"role": "assistant", "content": "936"},
]


def with_worked_example(row: dict[str, str]) -> dict[str, object]:
    """A model that knows no tools then makes a call now and again, which is enough to reward."""
    return {"history": EXAMPLE}
