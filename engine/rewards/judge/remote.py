"""Asks a judge behind an OpenAI-compatible endpoint. The client makes the retries, and heeds `Retry-After`."""

import asyncio
import base64
import mimetypes
import os
import re
import threading
from typing import Any

from engine.core.control import Control
from engine.core.errors import RewardError
from engine.host.secrets import keep_secret, with_secrets, without_secrets
from engine.rewards.judge.questions import Images, Question, Unfinished, Verdict, read_verdict, shortened
from engine.settings import RewardSettings

# These refuse one text, and say nothing of the next.
_ABOUT_THE_TEXT = re.compile(
    r"context[ _](length|size|window)|prompt is too long|content[ _](filter|policy|management)|invalid[ _]prompt"
    r"|moderation|flagged",
    re.IGNORECASE,
)
_CUT_OFF = "The judge ran out of tokens before it had finished. Raise max_tokens in its `args`."


class RemoteJudge:
    def __init__(self, reward: RewardSettings) -> None:
        self._reward, self.at_once = reward, reward.concurrency
        self.identity: object = [(reward.url or "").rstrip("/"), reward.model, reward.args or {}]
        self._options: dict[str, Any] = {"temperature": 0} | (reward.args or {})
        self._closed = threading.Event()
        self._tries = f", in {reward.retries + 1} tries" if reward.retries else ""
        if reward.api_key_env:
            keep_secret(reward.api_key_env)

    def prepare(self, control: Control) -> None:
        """It makes no call."""
        self._key()

    def ask(self, question: Question, images: Images, control: Control) -> Verdict:
        import openai  # Slow to import.

        from engine.rewards.judge.transport import body_of, post

        options, content = self._options, _content(question, images)
        try:
            filled = with_secrets(options)
            body = asyncio.run(post(self._reward, self._key(), self._closed, content, filled))
        except openai.APIStatusError as error:
            failure = _error_in(body_of(error.response))
            status, said = error.status_code, shortened(self._hidden(_message_of(failure)))
            if status == 400 and "temperature" in said and options.keys() - (self._reward.args or {}):
                self._options = self._reward.args or {}  # Reasoning models take no temperature but their own.
                return self.ask(question, images, control)
            is_in_reply = "sent_status" in error.response.extensions
            if (is_in_reply or status in (400, 403, 413, 422)) and _ABOUT_THE_TEXT.search(str(failure)):
                return Verdict(None, f"The endpoint refused this text: {said}")
            if is_in_reply:
                raise self._failure(f"answered with an error{self._tries if status >= 500 else ''}: {said}") from None
            cause = self._refusal(status, said)
            if images and status in (400, 404, 422, 500):
                cause += ". If its model reads no images, set `show_images` to false"
            raise self._failure(cause) from None
        except openai.APITimeoutError:
            limit = f"gave no answer in {self._reward.timeout:g} s{self._tries}"
            raise self._failure(f"{limit}. Raise its `timeout`, or lower its `concurrency`") from None
        except openai.APIError as error:
            cause = shortened(self._hidden(str(error.__cause__ or error))).rstrip(".")
            raise self._failure(f"cannot be reached{self._tries}: {cause}. Start it, or mend `url`") from None
        return self._verdict_in(body)

    def close(self) -> None:
        """A call that is under way may finish, since it is paid for. None is made again."""
        self._closed.set()

    def _key(self) -> str:
        if not (name := self._reward.api_key_env):
            return ""
        if not (key := os.environ.get(name, "").strip()):
            raise RewardError(f"the variable {name} is not set. Set it to the key, and start Tiller again")
        if not re.fullmatch("[!-~]+", key):
            raise RewardError(f"the variable {name} holds a space or a character that no key has")
        return key

    def _verdict_in(self, body: object) -> Verdict:
        match body:
            case {"choices": [{"finish_reason": "length"}, *_]}:  # A yes in unfinished reasoning is no verdict.
                return Unfinished(None, _CUT_OFF)
            case {"choices": [{"finish_reason": "content_filter"}, *_]}:
                return Verdict(None, "The endpoint refused this text: its content filter stopped the reply.")
            case {"choices": [{"message": dict(message)}, *_]}:
                content = message.get("content") or message.get("refusal")
                parts = content if isinstance(content, list) else [{"text": content}]
                text = "".join(str(part.get("text") or "") for part in parts if isinstance(part, dict))
                return read_verdict(self._hidden(text))
        said = shortened(self._hidden(_message_of(body)))
        raise self._failure(f"sent something other than a chat completion: {said}. Check `url`")

    def _refusal(self, status: int, said: str) -> str:
        name = self._reward.api_key_env
        if status in (401, 403):  # Such a message often quotes a part of the key.
            advice = f"Check the key in {name}" if name else "Name the variable that holds its key in `api_key_env`"
            return f"refused access (status {status}). {advice}"
        said = f": {said.rstrip('.')}" if said else ""
        if status == 429:
            return f"is limiting calls (status 429){said}. Lower its `concurrency`, or raise its `retries`"
        if status >= 500 or status == 408:
            return f"failed with status {status}{self._tries}{said}"
        return f"answered with status {status}{said}. Check `model`, and `url`, which usually ends in /v1"

    def _failure(self, what: str) -> RewardError:
        return RewardError(f"the judge at {self._reward.url} {what}")

    def _hidden(self, text: str) -> str:
        """An endpoint may echo what it was sent. This comes before any shortening, which could leave half a key."""
        key = self._key()
        return without_secrets(text.replace(key, f"${self._reward.api_key_env}") if key else text)


def _content(question: Question, images: Images) -> Any:
    if not images:
        return "".join(question)
    addresses = [
        f"data:{mimetypes.guess_type(name)[0]};base64,{base64.b64encode(data).decode()}" for name, data in images
    ]
    return [
        {"type": "text", "text": f"{question.instructions}The assistant was shown these images:\n"},
        *({"type": "image_url", "image_url": {"url": address}} for address in addresses),
        {"type": "text", "text": question.context + question.judged},
    ]


def _error_in(body: object) -> object:
    match body:
        case {"error": error} if error:
            return error
        case {"choices": [dict(choice), *_]}:
            return choice.get("error") or "its model ended with an error"
        case {"choices": _}:
            return "its reply has no choices"
    return body


def _message_of(body: object) -> str:
    while isinstance(body, dict) and (inner := body.get("error") or body.get("message") or body.get("detail")):
        body = inner
    return "" if body is None else str(body)
