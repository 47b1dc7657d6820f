"""Asks a judge behind an OpenAI-compatible endpoint. The client makes the retries, and heeds `Retry-After`."""

import os
import re
import threading
import weakref
from typing import Any

from engine.core.control import Control, Interrupted
from engine.core.errors import RewardError
from engine.host.secrets import keep_secret, without_secrets
from engine.rewards.judge.questions import Question, Verdict, read_verdict, shortened
from engine.settings import RewardSettings

# The client adds others from OPENAI_* variables, which were not meant for this endpoint.
_SENT_HEADERS = (
    "host",
    "accept",
    "accept-encoding",
    "connection",
    "content-length",
    "content-type",
    "user-agent",
    "x-stainless-raw-response",
)
# These refuse one text, and say nothing of the next.
_ABOUT_THE_TEXT = re.compile(r"context[ _](length|size|window)|prompt is too long|content[ _](filter|policy)", re.I)


class RemoteJudge:
    def __init__(self, reward: RewardSettings) -> None:
        self._reward, self.at_once = reward, reward.concurrency
        self.identity: object = [(reward.url or "").rstrip("/"), reward.model, reward.args or {}]
        self._options: dict[str, Any] = {"temperature": 0} | (reward.args or {})
        self._client: Any = None
        self._lock, self._closed = threading.Lock(), threading.Event()
        if reward.api_key_env:
            keep_secret(reward.api_key_env)

    def prepare(self, control: Control) -> None:
        """It makes no call."""
        with self._lock:
            self._client = self._client or self._connect(self._key())

    def ask(self, question: Question, control: Control) -> Verdict:
        import openai

        self.prepare(control)
        messages, options = [{"role": "user", "content": "".join(question)}], self._options
        try:
            response = self._client.chat.completions.with_raw_response.create(
                model=self._reward.model, messages=messages, extra_body=options
            )
        except openai.APIStatusError as error:
            said = self._hidden(_message_of(error.body))
            if error.status_code == 400 and "temperature" in said and options.keys() - (self._reward.args or {}):
                self._options = self._reward.args or {}  # Reasoning models take no temperature but their own.
                return self.ask(question, control)
            if error.status_code in (400, 413, 422) and _ABOUT_THE_TEXT.search(f"{error.code} {said}"):
                return Verdict(None, f"The endpoint refused this text: {shortened(said)}")
            raise self._failure(self._refusal(error.status_code, shortened(said))) from None
        except openai.APITimeoutError:
            limit = f"gave no answer in {self._reward.timeout:g} s{self._tries}"
            raise self._failure(f"{limit}. Raise its `timeout`, or lower its `concurrency`") from None
        except openai.APIError as error:
            cause = shortened(self._hidden(str(error.__cause__ or error))).rstrip(".")
            raise self._failure(f"cannot be reached{self._tries}: {cause}. Start it, or mend `url`") from None
        return read_verdict(self._hidden(self._reply_in(response.http_response)))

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

    def _connect(self, key: str) -> Any:
        import openai  # Slow to import.

        closed = self._closed

        def before_sending(request: Any) -> None:
            if closed.is_set():
                raise Interrupted
            for name in set(request.headers).difference(_SENT_HEADERS):
                del request.headers[name]
            if key:
                request.headers["authorization"] = f"Bearer {key}"

        http = openai.DefaultHttpxClient(follow_redirects=False, event_hooks={"request": [before_sending]})
        weakref.finalize(self, http.close)
        reward = self._reward
        return openai.OpenAI(
            base_url=reward.url, api_key="unused", timeout=reward.timeout, max_retries=reward.retries, http_client=http
        )

    def _reply_in(self, response: Any) -> str:
        try:
            body = response.json()
        except (ValueError, RecursionError):
            body = response.text
        match body:
            case {"choices": [{"message": dict(message)}, *_]}:
                content = message.get("content") or message.get("refusal")
                parts = content if isinstance(content, list) else [{"text": content}]
                return "".join(str(part.get("text") or "") for part in parts if isinstance(part, dict))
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

    @property
    def _tries(self) -> str:
        return f", in {self._reward.retries + 1} tries" if self._reward.retries else ""

    def _failure(self, what: str) -> RewardError:
        return RewardError(f"the judge at {self._reward.url} {what}")

    def _hidden(self, text: str) -> str:
        """An endpoint may echo what it was sent. This comes before any shortening, which could leave half a key."""
        key = self._key()
        return without_secrets(text.replace(key, f"${self._reward.api_key_env}") if key else text)


def _message_of(body: object) -> str:
    while isinstance(body, dict) and (inner := body.get("error") or body.get("message") or body.get("detail")):
        body = inner
    return "" if body is None else str(body)
