"""Files of many kinds, all model-written, and what is proposed for each."""

import json
from pathlib import Path

import pytest
from PIL import Image

from engine.core.control import Control
from engine.core.errors import InputError
from engine.settings.loading import load_settings
from sessions.new import models
from sessions.new.files import write_files
from sessions.new.proposal import Proposal
from sessions.new.questions import Interview, preview
from sessions.new.reading import Source
from sessions.new.recipe import recipe


def text(n):
    return f"The parcel number {n * 37 % 101} came to the wrong door"


def essay(n):
    return f"We are sorry about delivery {n * 7 % 31}, and will send someone round to fetch it back today."


def mood(n):
    return ["happy", "sad", "very cross"][n % 3]


def chat(n, reply):
    return [{"role": "user", "content": text(n)}, *([{"role": "assistant", "content": reply}] if reply else [])]


def tests_of(n):
    return [f"assert f({each}) == {each + n}" for each in range(3)]


tests_of.__test__ = False
# The row, its columns by role, and the method with its reward.
KINDS = {
    "json": (
        lambda n: {"id": n, "ticket": text(n), "record": json.dumps({"n": n})},
        "ticket record",
        "grpo json_match",
    ),
    "json first": (lambda n: {"rec": {"role": "x", "n": n}, "mail": text(n)}, "mail rec", "grpo json_match"),
    "json list": (lambda n: {"post": text(n), "tags": [mood(n), str(n)]}, "post tags", "grpo json_match"),
    "numbers": (lambda n: {"Unnamed: 0": n, "sum": f"{n} + 7", "total": n + 7}, "sum total", "grpo final_number"),
    "bare numbers": (lambda n: {"n": n, "square": n * n}, "n square", "grpo final_number"),
    "worked": (
        lambda n: {"question": text(n), "answer": f"{essay(n)}\n#### {n}"},
        "question answer",
        "grpo final_number",
    ),
    "formulas": (lambda n: {"problem": text(n), "answer": rf"\sqrt{{{n}}}"}, "problem answer", "grpo math_verify"),
    "labels": (lambda n: {"text": text(n), "label": n % 2}, "text label", "grpo choice"),
    "labels first": (lambda n: {"v1": mood(n), "v2": text(n)}, "v2 v1", "grpo choice"),
    "authors": (lambda n: {"post": text(n), "mood": mood(n), "author": f"A. {n}"}, "post mood", "grpo choice"),
    "one instruction": (
        lambda n: {"instruction": "Sort it.", "mail": text(n), "output": mood(n)},
        "instruction mail output",
        "grpo choice",
    ),
    "yes or no": (lambda n: {"question": text(n), "label": bool(n % 2)}, "question label", "grpo choice"),
    "ids and dates": (
        lambda n: {"ref": f"T-{n * 7 % 31}", "body": text(n), "mood": mood(n), "made": f"2026-01-{n % 28 + 1:02}"},
        "body mood",
        "grpo choice",
    ),
    "two texts": (
        lambda n: {"premise": essay(n), "claim": text(n), "gold": mood(n)},
        "premise claim gold",
        "grpo choice",
    ),
    "letters": (
        lambda n: {"stem": text(n), "A": "x", "B": f"y{n}", "C": "z", "key": "ABC"[n % 3]},
        "stem A, B, C key",
        "grpo choice",
    ),
    "q and a": (lambda n: {"Q": text(n), "A": f"door {n * 7}", "topic": mood(n)}, "Q A", "grpo exact_match"),
    "alternatives": (
        lambda n: {"question": text(n), "answers": [f"a {n}", "b"]},
        "question answers",
        "grpo exact_match",
    ),
    "squad": (
        lambda n: {"context": essay(n), "question": text(n), "answers": {"text": [f"a {n}"], "answer_start": [0]}},
        "question context answers.text",
        "grpo exact_match",
    ),
    "chinese": (
        lambda n: {"编号": n, "评论": f"第{n}个包裹送错了地方", "情感": "好差"[n % 2]},
        "评论 情感",
        "grpo choice",
    ),
    "corrections": (lambda n: {"raw": essay(n).replace("o", "0"), "clean": essay(n)}, "raw clean", "grpo cer"),
    "free text": (lambda n: {"mail": text(n), "ours": essay(n)}, "mail ours", "grpo judge"),
    "one column": (lambda n: {"ask": text(n) + "?"}, "ask", "grpo judge"),
    "no answers": (lambda n: {"question": text(n), "source": mood(n)}, "question", "grpo judge"),
    "plain text": (lambda n: {"text": essay(n)}, "text", "sft "),
    "mbpp": (
        lambda n: {"task_id": n, "text": text(n), "code": f"def f(x): return x + {n}", "test_list": tests_of(n)},
        "text code",
        "grpo unit_tests",
    ),
    "humaneval": (
        lambda n: {
            "prompt": f'def f(x):\n    """Add {n}."""\n',
            "canonical_solution": f"    return x + {n}\n",
            "test": f"def check(candidate):\n    assert candidate(0) == {n}",
            "entry_point": "f",
        },
        "prompt canonical_solution",
        "grpo unit_tests",
    ),
    "chats": (lambda n: {"dialog": chat(n, essay(n))}, "dialog", "sft "),
    "chats of json": (lambda n: {"messages": chat(n, json.dumps({"n": n}))}, "messages", "grpo json_match"),
    "open chats": (lambda n: {"messages": chat(n, "")}, "messages", "grpo judge"),
    "pairs": (lambda n: {"prompt": text(n), "chosen": essay(n), "rejected": "No."}, "prompt chosen rejected", "dpo "),
    "odd pairs": (lambda n: {"mail": text(n), "good": essay(n), "bad": f"No {n}."}, "mail good bad", "dpo "),
    "bare pairs": (lambda n: {"chosen": chat(n, essay(n)), "rejected": chat(n, "No.")}, "chosen rejected", "dpo "),
    "verdicts": (
        lambda n: {"prompt": text(n), "completion": essay(n), "label": n % 2},
        "prompt completion label",
        "kto ",
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_kind_of_file_gets_its_columns_method_and_reward(kind, propose, chat_model):
    row_of, columns, run = KINDS[kind]
    proposal = propose(row_of, model=str(chat_model))
    assert " ".join(proposal.examples.roles.values()) == columns
    assert f"{proposal.method.name} {proposal.reward}" == run
    settings = load_settings(write_files(proposal, [Path("run.toml")], Control())[0])
    assert f"{settings.method.name} {' '.join(settings.reward_names)}" == run
    assert preview(proposal)

    interview = Interview(proposal)
    while asked := interview.next_question():
        interview = interview.after(asked, next(iter(asked.options)), Control())
    assert recipe(interview.proposal, Path()) == recipe(proposal, Path())


@pytest.mark.parametrize(
    ("answer", "reward"), [(lambda n: f"lot {n}", "cer"), (lambda n: rf"\frac{{x}}{{{n}}}", "latex"), (mood, "choice")]
)
def test_images_are_found_under_any_name_and_get_a_model_that_sees(answer, reward, propose, tmp_path, chat_model):
    for n in range(12):
        Image.new("L", (8, 8), n).save(tmp_path / f"{n}.png")
    proposal = propose(lambda n: {"扫描": f"{n}.png", "内容": answer(n)}, 12, "scans.csv")
    assert (proposal.examples.roles, proposal.reward) == ({"image": "扫描", "answer": "内容"}, reward)
    assert models.model_named(proposal.model).reads_images
    with pytest.raises(InputError, match="reads only text"):
        propose(lambda n: {"scan": f"{n}.png", "says": answer(n)}, 12, model=str(chat_model))


@pytest.mark.parametrize(
    ("name", "run"),
    [
        ("gsm8k.jsonl", "grpo final_number"),
        ("latex_ocr", "grpo latex"),
        ("alpaca_zh.json", "grpo judge"),
        ("sharegpt_pairs.json", "dpo "),
        ("labelled_messages.json", "kto "),
    ],
)
def test_public_data(name, run, shared_inputs):
    proposal = Proposal(Source(str(shared_inputs / name), {}, Control()))
    settings = load_settings(write_files(proposal, [Path("run.toml")], Control())[0])
    assert (f"{proposal.method.name} {proposal.reward}", settings.train.replay) == (run, 0.1)


def test_the_users_columns_overrule_names_and_contents(propose):
    def row(n):
        return {"question": text(n), "answer": n, "mail": essay(n), "mood": mood(n)}

    assert propose(row, prompt="mail", answer="mood").examples.roles == {"prompt": "mail", "answer": "mood"}
    assert propose(row, answer="").examples.roles == {"prompt": "question"}
    with pytest.raises(InputError, match=r"no column 'male'\. The nearest is 'mail'"):
        propose(row, prompt="male")
    with pytest.raises(InputError, match="two roles"):
        propose(row, prompt="mail", answer="mail")


def test_labels_are_found_in_a_sorted_file(propose, chat_model):
    proposal = propose(lambda n: {"post": text(n), "mood": mood(n // 100)}, 300, model=str(chat_model))
    assert recipe(proposal, Path())[0]["rewards.choice.labels"] == ["happy", "sad", "very cross"]


@pytest.mark.parametrize(("answer", "lack"), [("unknown", "holds no number"), ("", "no answer")])
def test_a_row_that_would_stop_the_run_is_named_and_nothing_is_written(answer, lack, propose):
    proposal = propose(lambda n: {"question": text(n), "answer": answer if n == 25 else n})
    with pytest.raises(InputError, match=f"row 26: .*{lack}"):
        write_files(proposal, [Path("run.toml")], Control())
    assert not Path("run.toml").exists()


def test_sizes_follow_the_rows_the_answers_and_the_machine(propose, chat_model, monkeypatch):
    def runs(count, words=1):
        row_of = lambda n: {"mail": f"{text(n)} {n}", "record": {"says": "door " * words}}  # noqa: E731
        return recipe(propose(row_of, count, sft_first=True, model=str(chat_model), answer="record"), Path())

    (few, _), (many, short), (_, long) = runs(6), runs(1000), runs(30, words=60)
    assert (few["data.holdout"], few["train.steps"], many["data.holdout"], many["train.steps"]) == (1, 7, 48, 150)
    tokens = models.count_tokens(str(chat_model), [json.dumps({"says": "door " * 60})])[0]
    assert short["method.max_completion_length"] < tokens < long["method.max_completion_length"] < 2 * tokens
    monkeypatch.setattr(models, "this_machine", lambda: models.Machine(32 * 10**9, is_cpu=False))
    assert runs(1000)[1]["train.steps"] > 10 * short["train.steps"]


def test_models_are_offered_by_task_with_their_size_and_fit():
    small, large = models.Machine(8 * 10**9, is_cpu=False), models.Machine(32 * 10**9, is_cpu=False)
    offered = models.models_for(models.IMAGES, small)
    assert all(model.reads_images for model in offered.values())
    last = list(offered.values())[-1]
    assert (last.describe(small), last.fits(large)) == ("images, 5.6 GB download, too large", True)
    assert "Coder" in next(iter(models.models_for(models.CODE, small)))
