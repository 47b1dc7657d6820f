"""A session whose groups are written by hand, so that what each command should find is known."""

from engine.core.records import Group, Rollout
from engine.methods.advantages import group_advantages
from sessions.store.writer import Writer
from tests.builders.text import new_session

LENGTH = "def vowels(response, truth):\n    return len(response)\n"
# By step: a bucket, a prompt, an answer and the completions. One that ends in … was cut.
GROUPS = {
    1: [("x", "Say a.", "a", ["a", "bbb", "cc"]), ("y", 'Say "É" 你好', "é", ["é", "o", "i"])],
    2: [("x", "Say b.", "b", ["b", "bb", "long tex…"]), ("x", "Say a.", "a", ["aa", "ab", "A"])],
    3: [("y", [{"role": "user", "content": "Say c."}], "c", ["c", "cd", "ccc"])],
}


def written_session(folder, model, steps=GROUPS):
    """Its reward is the length."""
    session = new_session(folder, model, {"data.system": "Be brief."}, LENGTH)
    with Writer(session) as writer:
        for step, rows in steps.items():
            groups = []
            for number, (bucket, prompt, answer, texts) in enumerate(rows):
                advantages = group_advantages([len(text) for text in texts])
                rollouts = [
                    Rollout(
                        text,
                        [5] * len(text),
                        [-1.0] * len(text),
                        "length" if "…" in text else "stop",
                        {"vowels": len(text)},
                        len(text),
                        advantage,
                    )
                    for text, advantage in zip(texts, advantages, strict=True)
                ]
                groups.append(Group(step, number, prompt, answer, bucket, {}, rollouts, reward_version=1))
            figures = {"loss": 0.0, "grad_norm": 1.0, "reward": float(step), "rewards": {"vowels": step}, "buckets": {}}
            writer.append_step({"step": step, "seconds": 1.0, "reward_version": 1, **figures}, groups)
    return session


def numbers_apart(value, numbers):
    if isinstance(value, dict):
        return {
            key: numbers_apart(each, numbers) for key, each in sorted(value.items()) if not key.startswith("seconds")
        }
    if isinstance(value, list):
        return [numbers_apart(each, numbers) for each in value]
    return numbers.append(value) if isinstance(value, float) else value
