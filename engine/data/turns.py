"""One conversation format from several: ShareGPT's names, and the ways of writing tool calls and their results."""

import json
from typing import Any

from engine.core.records import Message

_ROLES = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "assistant", "chatgpt", "bot", "model"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call"), "tool_call"),
    **dict.fromkeys(("observation", "tool", "tool_response"), "tool"),
    "system": "system",
}
_TOOLS_INTRODUCTION = (
    "You may call these tools, by writing a JSON object with `name` and `arguments` in <tool_call> tags:"
)


def is_turn(value: Any) -> bool:
    return isinstance(value, dict) and bool(value.get("role") or value.get("from"))


def in_standard_form(turn: Any) -> Message:
    """With `role` and `content`. Keys that Parquet filled in with nulls, because other turns have them, are gone."""
    if not is_turn(turn):
        raise ValueError('each of its messages must look like {"role": "user", "content": "…"}')
    present = {key: value for key, value in turn.items() if value is not None}
    if "role" not in present:
        role = str(present.pop("from"))
        if role.lower() not in _ROLES:
            raise ValueError(f"a message is from '{role}', which is none of human, gpt, function_call and observation")
        present |= {"role": role, "content": present.pop("value", None)}
    return present | {"role": _ROLES.get(str(present["role"]).lower(), present["role"])}


def with_calls_gathered(turns: list[Message]) -> list[Message]:
    """A turn that is a tool call joins the assistant's turn before it, or becomes one."""
    gathered: list[Message] = []
    for turn in turns:
        if turn["role"] != "tool_call":
            calls = _parsed(turn.get("tool_calls") or [], "tool call")
            gathered.append(turn | {"tool_calls": list(map(_call, calls))} if calls else turn)
            continue
        joins = gathered and gathered[-1]["role"] == "assistant"
        reply = gathered.pop() if joins else {"role": "assistant", "content": ""}
        calls = [*reply.get("tool_calls", []), *map(_call, _parsed(turn["content"], "tool call"))]
        gathered.append(reply | {"tool_calls": calls})
    return gathered


def read_tools(value: Any) -> list[dict[str, Any]]:
    """Definitions as chat templates take them, from a list or its JSON text."""
    tools = _parsed(value, "tools column") if value else []
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]


def with_tools_as_text(turns: list[Message], tools: list[dict[str, Any]]) -> list[Message]:
    """For a chat template that knows nothing of tools."""
    plain: list[Message] = []
    for index, turn in enumerate(turns):
        if turn["role"] == "tool":
            result = f"<tool_response>\n{turn['content']}\n</tool_response>"
            earlier = [plain.pop()["content"]] if index and turns[index - 1]["role"] == "tool" else []
            plain.append({"role": "user", "content": "\n".join([*earlier, result])})
        elif turn.get("tool_calls"):
            plain.append({"role": turn["role"], "content": reply_text(turn)})
        else:
            plain.append(turn)
    if not tools:
        return plain
    listing = "\n".join([_TOOLS_INTRODUCTION, *(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)])
    if plain[0]["role"] == "system":
        return [plain[0] | {"content": f"{plain[0]['content']}\n\n{listing}"}, *plain[1:]]
    return [{"role": "system", "content": listing}, *plain]


def reply_text(turn: Message) -> str:
    """Its content, and then its tool calls."""
    calls = (json.dumps(call.get("function", call), ensure_ascii=False) for call in turn.get("tool_calls") or [])
    return "\n".join(filter(None, [turn["content"], *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]))


def _call(written: dict[str, Any]) -> dict[str, Any]:
    function = written.get("function") or written
    if not isinstance(function, dict) or not function.get("name"):
        raise ValueError("a tool call has no `name`")
    arguments = function.get("arguments") or {}
    arguments = _parsed(arguments, "tool call's arguments")[0] if isinstance(arguments, str) else arguments
    identifier = {"id": written["id"]} if written.get("id") else {}
    return {**identifier, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _parsed(value: Any, what: str) -> list[dict[str, Any]]:
    """One object or several, perhaps as JSON text."""
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except json.JSONDecodeError as error:
        raise ValueError(f"its {what} is not valid JSON ({error.msg}): {value!r:.80}") from error
    objects = value if isinstance(value, list) else [value]
    if not all(isinstance(each, dict) for each in objects):
        raise ValueError(f"its {what} must hold JSON objects, not {value!r:.80}")
    return objects
