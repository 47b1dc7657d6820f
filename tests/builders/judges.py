"""A judge's settings, and an OpenAI-compatible endpoint on loopback whose answers a test chooses."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from engine.core.control import Control
from tests.builders.text import bare_settings

KEY = "made-up-9f3a7c1e5b2d8046"
# As an answer's body: the bytes that stand for its headers are sent, and then spaces without end.
TRICKLE = object()


def judge_changes(**options):
    own = {"function": "judge", "rubric": "is it good?", "model": "some/judge"} | options
    return {f"rewards.good.{key}": value for key, value in own.items()}


def judged_settings(folder=None, **options):
    changes = judge_changes(**options) | {"rewards.exact_match": None}
    return bare_settings(changes | ({"session_folder": str(folder)} if folder else {}))


def verdicts_of(scorer, *groups):
    rollouts = [each for group in scorer.score(list(groups), Control()) for each in group.rollouts]
    return [(each.rewards["good"], each.printed.get("good", "")) for each in rollouts]


def saying(text, **others):
    return 200, {"choices": [{"message": {"role": "assistant", "content": text}, **others}]}, {"retry-after-ms": "1"}


def failing(status, message="it broke"):
    return status, {"error": {"message": message}}, {"retry-after-ms": "1"}


def judged_text(body):
    return body["messages"][0]["content"].rpartition("<assistant>\n")[2].partition("\n</assistant>")[0]


def liking_vowels(body):
    is_good = bool(set(judged_text(body)) & set("aeiou"))
    return saying(f"Reason: It has {'a' if is_good else 'no'} vowel.\nVerdict: {'yes' if is_good else 'no'}")


class Endpoint(ThreadingHTTPServer):
    """`answer` takes a request's body, and gives a status, a body and headers."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.answer, self.bodies, self.headers, self.ended = liking_vowels, [], [], threading.Event()

    def answers_first(self, *answers):
        waiting = list(answers)
        self.answer = lambda body: (waiting.pop(0) if waiting else liking_vowels)(body)

    def hanging(self, body):
        self.ended.wait()
        return liking_vowels(body)


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.bodies.append(body)
        self.server.headers.append({name.lower(): value for name, value in self.headers.items()})
        status, reply, headers = self.server.answer(body)
        if reply is TRICKLE:
            self._trickle(headers)
            return
        data = (reply if isinstance(reply, str) else json.dumps(reply)).encode()
        with suppress(ConnectionError):
            self.send_response(status)
            for name, value in (headers | {"content-type": "application/json", "content-length": len(data)}).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(data)

    def _trickle(self, start):
        with suppress(ConnectionError):
            self.wfile.write(start)
            while not self.server.ended.wait(0.01):
                self.wfile.write(b" ")

    def log_message(self, *_):
        pass


@contextmanager
def serving():
    with Endpoint() as endpoint:
        threading.Thread(target=endpoint.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield endpoint
        finally:
            endpoint.ended.set()
            endpoint.shutdown()
