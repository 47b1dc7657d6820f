"""The tokens between two of the model's turns, found by rendering a stand-in conversation.

The real one is never rendered again: a template drops earlier reasoning, respaces JSON and merges tokens.
"""

import re

from engine.core.records import Message
from engine.data.rows.turns import with_calls_as_text
from engine.tokens.chat import Chat
from engine.tokens.prompt import Prompt

_WRITTEN, _REPLIED = "qZx9writtenxZq", "qZx9repliedxZq"
_QUESTION = {"role": "user", "content": "Hello."}


def between_turns(chat: Chat, replies: list[Message], is_closed: bool) -> Prompt:
    """What the model reads next. A turn that `is_closed` has its end token, and any other is given the template's."""
    marked = chat.render(_stand_in([reply | {"content": _REPLIED} for reply in replies]), True)
    if marked.count(_REPLIED) < len(replies) and replies[0]["role"] == "tool":  # The template passes over results.
        return between_turns(chat, with_calls_as_text(replies), is_closed)
    start = marked.rindex(_WRITTEN) + len(_WRITTEN)
    gap = marked[start:].partition(_REPLIED)[0]
    ends = [text for text, token in chat.control_texts.items() if token in chat.end_tokens]
    if closer := _first_of(ends, gap) or _first_of(list(chat.control_texts), gap):
        # What comes before a call's closer is the rest of the call, which the model has written.
        start += closer.end() if is_closed else closer.start()
    shown = [reply | {"content": chat.as_text(reply["content"])} for reply in replies]
    text = chat.render(_stand_in(shown), True)[start:] or "\n"
    return Prompt(chat.tokens_going_on(text), chat.tags.opened_by(text))


def stand_in_call(name: str, value: str, number: int = 0) -> Message:
    """Mistral's templates take an id of nine characters only."""
    return {"id": f"call{number:05}", "type": "function", "function": {"name": name, "arguments": {"key": value}}}


def _stand_in(replies: list[Message]) -> list[Message]:
    if replies[0]["role"] != "tool":
        return [_QUESTION, {"role": "assistant", "content": _WRITTEN}, *replies]
    calls = [stand_in_call(reply["name"], _WRITTEN, number) for number, reply in enumerate(replies)]
    results = [reply | {"tool_call_id": call["id"]} for reply, call in zip(replies, calls, strict=True)]
    return [_QUESTION, {"role": "assistant", "content": "", "tool_calls": calls}, *results]


def _first_of(texts: list[str], within: str) -> re.Match[str] | None:
    return re.search("|".join(map(re.escape, texts)), within) if texts else None
