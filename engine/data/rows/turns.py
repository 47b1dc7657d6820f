"""One conversation format from several: ShareGPT's names, and the ways of writing tool calls and their results."""

import json
import math
import unicodedata
from typing import Any

from engine.core.records import Message

_ROLES = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "assistant", "chatgpt", "bot", "model"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call"), "tool_call"),
    **dict.fromkeys(("observation", "tool", "tool_response", "function", "ipython"), "tool"),
    "system": "system",
    "developer": "developer",
}
# As OpenAI, ms-swift and Axolotl name it.
_WEIGHT_KEYS = ("weight", "loss", "train", "training")
CALL_INSTRUCTION = "You may call these tools, by writing a JSON object with `name` and `arguments` in <tool_call> tags:"
# Set on a prompt's last message when the reply goes on from its text: a prefill, or text that takes no template.
CONTINUED = "is_continued"


def is_turn(value: Any) -> bool:
    return isinstance(value, dict) and bool(value.get("role") or value.get("from"))


def is_chat_turn(value: Any) -> bool:
    """As opposed to any object that has a `role`."""
    is_spoken = is_turn(value) and _role_name(value.get("role") or value["from"]) in _ROLES
    return is_spoken and bool(value.keys() & {"content", "value", "tool_calls"})


def in_standard_form(turn: Any) -> Message:
    """With `role` and `content`. Keys that Parquet filled in with nulls, because other turns have them, are gone."""
    if not is_turn(turn):
        raise ValueError('each of its messages must look like {"role": "user", "content": "…"}')
    present = {key: value for key, value in turn.items() if value is not None}
    if "role" not in present:
        role = str(present.pop("from"))
        if _role_name(role) not in _ROLES:
            raise ValueError(f"a message is from '{role}', which is none of human, gpt, function_call and observation")
        present |= {"role": role, "content": present.pop("value", None)}
    if "function_call" in present and not present.get("tool_calls"):
        present["tool_calls"] = present.pop("function_call")
    weight_of(present)
    return present | {"role": _ROLES.get(_role_name(present["role"]), present["role"])}


def _role_name(role: Any) -> str:
    return unicodedata.normalize("NFKC", str(role)).strip(" .:").lower()


def weight_of(turn: Message) -> float:
    """What the loss of a reply's tokens is multiplied by."""
    weight = next((turn[key] for key in _WEIGHT_KEYS if key in turn), 1)
    if not isinstance(weight, int | float) or not 0 <= weight < math.inf:
        raise ValueError(f"a message's weight is {weight!r:.40}, where a number from 0 up is needed")
    return float(weight)


def with_rounds_split(turns: list[Any]) -> list[Any]:
    """A round is `[question, reply]`, or ms-swift's `{"human": …, "assistant": …}`. It becomes two messages."""

    def split(turn: Any) -> list[Any]:
        if isinstance(turn, dict) and not is_turn(turn) and turn.keys() & {"human", "user"}:
            turn = [turn.get("human") or turn.get("user"), turn.get("assistant")]
        if not isinstance(turn, list) or len(turn) != 2:
            return [turn]
        said = zip(("user", "assistant"), turn, strict=True)
        return [{"role": role, "content": content} for role, content in said if content is not None]

    return [message for turn in turns for message in split(turn)]


def without_padding(value: Any) -> Any:
    """Parquet gives an object every key that the others in its column have, with null as the value."""
    if isinstance(value, dict):
        return {key: without_padding(each) for key, each in value.items() if each is not None}
    return list(map(without_padding, value)) if isinstance(value, list) else value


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


def with_calls_as_text(turns: list[Message]) -> list[Message]:
    """For a chat template that knows nothing of tools."""
    plain: list[Message] = []
    for index, turn in enumerate(turns):
        if turn["role"] == "tool":
            result = f"<tool_response>\n{turn['content']}\n</tool_response>"
            earlier = [plain.pop()["content"]] if index and turns[index - 1]["role"] == "tool" else []
            plain.append({"role": "user", "content": "\n".join([*earlier, result])})
        elif turn.get("tool_calls"):
            rest = {key: value for key, value in turn.items() if key != "tool_calls"}
            plain.append(rest | {"content": reply_text(turn)})
        else:
            plain.append(turn)
    return plain


def with_tools_listed(
    turns: list[Message], tools: list[dict[str, Any]], instruction: str, as_system: bool
) -> list[Message]:
    """In the system message, or before the first message's text where the template has no system role."""
    listing = "\n".join([instruction, *(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)])
    first, content = turns[0], turns[0]["content"]
    if first["role"] == "system":
        return [first | {"content": f"{content}\n\n{listing}"}, *turns[1:]]
    if as_system:
        return [{"role": "system", "content": listing}, *turns]
    return [with_text_before(first, listing), *turns[1:]]


def with_text_before(turn: Message, text: str) -> Message:
    text, content = f"{text}\n\n", turn["content"]
    content = text + content if isinstance(content, str) else [{"type": "text", "text": text}, *content]
    return turn | {"content": content}


def reply_text(turn: Message) -> str:
    """Its content, and then its tool calls."""
    return "\n".join(filter(None, [turn["content"], *map(call_text, turn.get("tool_calls") or [])]))


def call_text(call: dict[str, Any]) -> str:
    return f"<tool_call>\n{json.dumps(call.get('function', call), ensure_ascii=False)}\n</tool_call>"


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
