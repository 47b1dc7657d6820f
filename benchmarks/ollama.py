"""Exports a run for Ollama, and compares Ollama's prompt tokens and greedy answers with Tiller's.

python -m benchmarks.ollama RUN [--rows 8]

It needs `ollama` on the PATH. It starts a server of its own on loopback, with its own models, and pulls nothing.
"""

import argparse
import json
import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx_lm.generate import generate_step

from engine.core.control import Control
from engine.core.records import Message
from engine.export.companions import end_tokens
from engine.models.load import load_policy
from engine.training.optimizer import Optimizer
from sessions.formatting.wording import question
from sessions.results.exporting import Request, export
from sessions.results.model_card import system_prompt_of
from sessions.store.home import find_session
from sessions.store.session import Session

AWKWARD = 'Order  12345 costs $1,299.00... it\'s "late"!?\n\n\t{{ .Prompt }} 你好, café 🙂 '


class Ollama:
    def __init__(self, folder: Path) -> None:
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._address = f"127.0.0.1:{free.getsockname()[1]}"
        self.environment = {"PATH": os.environ["PATH"], "HOME": str(folder), "OLLAMA_MODELS": str(folder / "models")}
        self.environment |= {"OLLAMA_HOST": self._address, "OLLAMA_NO_CLOUD": "1"}

    def run(self, *words: object) -> None:
        done = subprocess.run(["ollama", *map(str, words)], env=self.environment, capture_output=True, text=True)
        assert not done.returncode, done.stderr

    def ask(self, path: str, tokens: int = 1, **body: Any) -> Any:
        options = {"temperature": 0, "num_predict": tokens, "num_thread": 1, "num_ctx": 512}
        with closing(HTTPConnection(self._address)) as connection:
            connection.request("POST", path, json.dumps({"model": "run", "stream": False, "options": options} | body))
            answer = json.load(connection.getresponse())
        assert "error" not in answer, answer
        return answer

    def prompt_tokens(self, messages: list[Message]) -> list[int]:
        """Ollama returns the tokens of a text only together with those of its reply, so a stop text ends that."""
        text = self.ask("/api/chat", messages=messages, _debug_render_only=True)["_debug_info"]["rendered_template"]
        options = {"num_predict": 1, "num_thread": 1, "num_ctx": 512, "stop": [""]}
        return list(self.ask("/api/generate", prompt=text, template="{{ .Prompt }}", options=options)["context"])

    def wait(self) -> None:
        for _ in range(600):
            with suppress(ConnectionError), closing(HTTPConnection(self._address)) as connection:
                return connection.connect()
            time.sleep(0.1)
        raise TimeoutError("Ollama did not start.")


@contextmanager
def serving() -> Iterator[Ollama]:
    with tempfile.TemporaryDirectory() as folder:
        ollama, quiet = Ollama(Path(folder)), subprocess.DEVNULL
        with subprocess.Popen(["ollama", "serve"], env=ollama.environment, stdout=quiet, stderr=quiet) as server:
            try:
                ollama.wait()
                yield ollama
            finally:
                server.terminate()


def compared(ollama: Ollama, session: Session, chats: list[list[str]], tokens: int) -> list[dict[str, Any]]:
    """Each chat alternates between the user and the model. Each result holds pairs, of Tiller's and Ollama's."""
    with tempfile.TemporaryDirectory() as folder:
        step = export(session, folder, Request("ollama"), Control())["step"]
        ollama.run("create", "run", "-f", Path(folder, "Modelfile"))
    settings, system = session.engine_settings(session.revision), system_prompt_of(session, step)
    plain = settings.model_copy(update={"train": settings.train.model_copy(update={"fast_paths": []})})
    policy, instruction, results = load_policy(plain, Control(), with_images=False), settings.data.instruction, []
    Optimizer(policy).restore(session.checkpoints.load(step))
    for texts in chats:
        messages = [{"role": ("user", "assistant")[place % 2], "content": text} for place, text in enumerate(texts)]
        last = {"role": "user", "content": "\n\n".join(filter(None, [instruction, texts[-1]]))}
        first = [{"role": "system", "content": system}] if system else []
        prompt = policy.chat.encode([*first, *messages[:-1], last])
        written = []
        for token, _ in generate_step(mx.array(prompt.token_ids), policy.network.eval(), max_tokens=tokens):
            if token in end_tokens(policy):
                break
            written.append(token)
        reply = ollama.ask("/api/chat", tokens, messages=messages)
        # Its list leaves out a first token that the tokenizer adds, and its count does not.
        added = 0 if policy.chat.has_turns else len(policy.chat.tokenizer.encode(""))
        results.append(
            {
                "tokens": (prompt.token_ids[added:], ollama.prompt_tokens(messages)),
                "count": (len(prompt.token_ids), reply["prompt_eval_count"]),
                "answer": (policy.chat.tokenizer.decode(written), reply["message"]["content"]),
            }
        )
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("--rows", type=int, default=8, help="Held-out prompts to compare on.")
    parser.add_argument("--tokens", type=int, default=40, help="The longest answer.")
    options = parser.parse_args()
    session = find_session(options.run)
    data, groups = session.settings.data, session.held_out_groups(session.held_out.last_step() or 0)
    chats = [[question(group.prompt).removeprefix(f"{data.instruction}\n\n")] for group in groups[: options.rows]]
    if data.source != "addition":  # Its model knows only digits.
        chats += [[AWKWARD], ["Hello.", "Hello! How can I help?", *chats[0]]]
    with serving() as ollama:
        results = compared(ollama, session, chats, options.tokens)
    for key in ("tokens", "count", "answer"):
        differing = [each[key] for each in results if each[key][0] != each[key][1]]
        print(f"{key}: the same for {len(results) - len(differing)} of {len(results)} prompts", *differing, sep="\n  ")
    print(f"The first answer: {results[0]['answer'][1]!r}")


if __name__ == "__main__":
    main()
