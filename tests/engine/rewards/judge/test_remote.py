import base64
import io
import socket
import subprocess
import sys
import threading
from contextlib import closing

import pytest
from PIL import Image

from engine.core.control import Control, Interrupted
from engine.core.errors import RewardError
from engine.data.previews import preview
from engine.rewards.judge.transport import is_on_this_machine
from engine.rewards.scorer import Scorer
from tests.builders.judges import KEY, TRICKLE, failing, judged_settings, liking_vowels, saying, serving, verdicts_of
from tests.builders.text import group_of, wait_until

YES, NO = (1.0, "yes: It has a vowel"), (0.0, "no: It has no vowel")


@pytest.fixture
def judge(endpoint, tmp_path):
    def judging(*texts, **options):
        with closing(Scorer(judged_settings(tmp_path, **{"url": endpoint.url} | options))) as scorer:
            return verdicts_of(scorer, group_of(texts))

    return judging


def test_calls_are_made_at_once_and_each_text_is_asked_about_once(judge, endpoint):
    together = threading.Barrier(3, timeout=30)
    endpoint.answer = lambda body: (together.wait(), liking_vowels(body))[1]
    assert judge("a", "b", "a", "e") == [YES, NO, YES, YES]
    assert judge("e", "b", weight=2.0, timeout=5.0) == [YES, NO]
    assert len(endpoint.bodies) == 3


@pytest.mark.parametrize("other", [{"rubric": "is it bad?"}, {"model": "other"}, {"args": {"seed": 1}}])
def test_another_question_is_asked_anew(judge, endpoint, other):
    assert judge("a") == judge("a", **other) == [YES]
    assert len(endpoint.bodies) == 2


def test_a_damaged_file_costs_only_its_damaged_verdicts(judge, endpoint, tmp_path):
    judge("a", "b", concurrency=1)
    (kept := tmp_path / "verdicts.jsonl").write_bytes(b"[]\n\xff\n" + kept.read_bytes()[:-9])
    assert judge("a", "b") == judge("a", "b") == [YES, NO]
    assert len(endpoint.bodies) == 3


def test_rate_limits_and_failures_are_waited_out(judge, endpoint):
    endpoint.answers_first(lambda _: failing(429), lambda _: failing(503), lambda _: failing(429))
    assert judge("a") == [YES]
    assert len(endpoint.bodies) == 4


def test_a_call_that_runs_out_of_time_is_made_again(judge, endpoint):
    endpoint.answers_first(endpoint.hanging)
    assert judge("a", timeout=0.3) == [YES]
    endpoint.answer = endpoint.hanging
    with pytest.raises(RewardError, match=r"gave no answer in 0\.05 s"):
        judge("b", timeout=0.05, retries=0)


@pytest.mark.parametrize(
    ("answer", "cause", "calls"),
    [
        (failing(429, "slow down"), r"limiting calls \(status 429\): slow down", 3),
        (failing(500), "status 500, in 3 tries: it broke", 3),
        (failing(404, "no such model"), "status 404: no such model. Check `model`", 1),
        (failing(403), "refused access", 1),
        (failing(200), "answered with an error, in 3 tries: it broke", 3),
        ((200, {"error": {"code": 402, "message": "no credit"}}, {}), "answered with an error: no credit", 1),
        (failing(401), "refused access .* `api_key_env`", 1),
        ((200, "<html>Welcome</html>", {}), "other than a chat completion: <html>Welcome", 1),
        ((307, "", {"location": "/elsewhere"}), "status 307", 1),
    ],
)
def test_an_endpoint_that_keeps_failing_gives_its_cause(judge, endpoint, answer, cause, calls):
    endpoint.answer = lambda _: answer
    with pytest.raises(RewardError, match=f"Reward 'good' failed: the judge at {endpoint.url} .*{cause}"):
        judge("a", "b", retries=2, concurrency=1)
    assert len(endpoint.bodies) == calls


def test_an_endpoint_that_is_down_gives_its_cause(judge):
    with closing(socket.socket()) as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(RewardError, match=r"cannot be reached|gave no answer"):
            judge("a", url=f"http://127.0.0.1:{deaf.getsockname()[1]}/v1", retries=0, timeout=2.0)


@pytest.mark.parametrize(
    ("answer", "reason"),
    [
        (saying("Hard to say."), "No verdict could be read in: Hard to say."),
        (saying(None), "No verdict could be read in: (nothing)"),
        (failing(400, "past the context length"), "The endpoint refused this text: past the context length"),
        (failing(403, "flagged by moderation"), "The endpoint refused this text: flagged by moderation"),
        ((400, {"error": {"code": "invalid_prompt", "message": "no"}}, {}), "The endpoint refused this text: no"),
        ((200, {"error": {"code": 403, "message": "flagged"}}, {}), "The endpoint refused this text: flagged"),
    ],
)
def test_no_verdict_is_none_and_is_not_asked_for_again(judge, endpoint, answer, reason):
    endpoint.answer = lambda _: answer
    assert judge("a") == judge("a") == [(None, reason)]
    assert len(endpoint.bodies) == 1


@pytest.mark.parametrize(
    "answer",
    [
        (200, {"choices": []}, {"retry-after-ms": "1"}),
        (200, {"id": "1"}, {"retry-after-ms": "1"}),
        saying("Verdict: no", finish_reason="error"),
        saying("Verdict: no", error={"code": 500, "message": "lost"}),
    ],
)
def test_a_failure_under_status_200_is_tried_again_and_never_kept(judge, endpoint, answer):
    endpoint.answers_first(lambda _: answer, lambda _: answer)
    with pytest.raises(RewardError, match="answered with an error"):
        judge("a", retries=0)
    assert judge("a") == [YES]


@pytest.mark.parametrize("text", [None, "<think>Hm", "No, wait. Let me see"])
def test_a_reply_that_was_cut_off_is_no_verdict_and_is_not_kept(judge, endpoint, text):
    endpoint.answers_first(lambda _: saying(text, finish_reason="length"))
    [(score, reason)] = judge("a")
    assert (score, "Raise max_tokens" in reason) == (None, True)
    assert judge("a") == [YES]


@pytest.mark.parametrize("start", [b"HTTP/1.1 200 OK\r\n\r\n", b"HTTP/1.1 200 OK\r\nx-padding:"])
def test_the_time_limit_covers_a_reply_that_trickles(judge, endpoint, start):
    endpoint.answer = lambda _: (200, TRICKLE, start)
    with pytest.raises(RewardError, match=r"gave no answer in 0\.2 s"):
        judge("a", timeout=0.2, retries=0)


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_a_judge_on_this_machine_is_not_called_through_the_proxy(judge, endpoint, monkeypatch, host):
    with serving() as proxy:
        for name in ("http_proxy", "all_proxy"):
            monkeypatch.setenv(name, proxy.url.removesuffix("/v1"))
        monkeypatch.setenv("no_proxy", "")
        assert judge("a", url=endpoint.url.replace("127.0.0.1", host)) == [YES]
    assert (len(endpoint.bodies), proxy.bodies) == (1, [])


def test_this_machine_is_known_by_any_of_its_addresses():
    own = ["LOCALHOST.", "judge.localhost", "127.0.0.2", "127.1", "0.0.0.0", "[::1]", "[::ffff:127.0.0.1]"]
    others = ["localhost.example", "127.0.0.1.example", "192.0.2.1"]
    assert [host for host in own + others if is_on_this_machine(f"http://{host}:8080/v1")] == own


def test_images_are_sent_from_the_step_or_from_the_session(endpoint, tmp_path):
    def colours_sent():
        parts = [part for body in endpoint.bodies for part in body["messages"][0]["content"] if "image_url" in part]
        files = [base64.b64decode(part["image_url"]["url"].removeprefix("data:image/png;base64,")) for part in parts]
        return [Image.open(io.BytesIO(file)).getpixel((0, 0)) for file in files]

    endpoint.answer = lambda _: saying("Verdict: yes")
    red, blue = Image.new("RGB", (4, 4), "red"), Image.new("RGB", (4, 4), "blue")
    with closing(Scorer(judged_settings(tmp_path, url=endpoint.url, concurrency=1))) as scorer:
        groups = scorer.judges.show([group_of(["a"])] * 2, [[red], [blue]])
        verdicts_of(scorer, *groups)
        assert colours_sent() == [(255, 0, 0), (0, 0, 255)]
        (tmp_path / "images").mkdir()
        (tmp_path / "images" / groups[0].images[0]).write_bytes(preview(red)[1])
    for options in ({"rubric": "is it red?"}, {"show_images": False}):
        with closing(Scorer(judged_settings(tmp_path, url=endpoint.url, **options))) as scorer:
            verdicts_of(scorer, groups[0])
    assert (colours_sent()[2:], len(endpoint.bodies)) == ([(255, 0, 0)], 4)
    with closing(Scorer(judged_settings(tmp_path))) as local, pytest.raises(RewardError, match="reads only text"):
        verdicts_of(local, groups[0])


def test_a_judge_that_has_scored_nothing_fails_and_is_asked_afresh(judge, endpoint, tmp_path):
    endpoint.answer = lambda _: saying("Hard to say.")
    with closing(Scorer(judged_settings(tmp_path, url=endpoint.url))) as scorer:
        verdicts_of(scorer, group_of(["a", "b"]))
        scorer.judges.check_answers(least=3)
        with pytest.raises(RewardError, match=r"gave no verdict on any of 2 texts\. .*Hard to say"):
            scorer.judges.check_answers()
    endpoint.answer = liking_vowels
    assert judge("a", "b") == [YES, NO]


def test_a_model_that_takes_no_temperature_is_asked_without(judge, endpoint):
    endpoint.answer = lambda body: failing(400, "no temperature") if "temperature" in body else liking_vowels(body)
    assert judge("a", "b", concurrency=1, args={"max_tokens": 9}) == [YES, NO]
    assert [(body.get("temperature"), body["max_tokens"]) for body in endpoint.bodies] == [(0, 9), (None, 9), (None, 9)]
    with pytest.raises(RewardError, match="no temperature"):
        judge("a", args={"temperature": 0.5})


def test_a_call_under_way_when_a_step_is_abandoned_is_not_made_twice(judge, endpoint, tmp_path):
    class Stopping(Control):
        def poll(self):
            wait_until(lambda: endpoint.bodies)
            raise Interrupted

    endpoint.answers_first(endpoint.hanging)
    settings = judged_settings(tmp_path, url=endpoint.url, concurrency=1)
    with closing(Scorer(settings)) as scorer, pytest.raises(Interrupted):
        scorer.score([group_of(["a", "b", "c"])], Stopping())
    endpoint.answer = lambda body: (endpoint.ended.set(), liking_vowels(body))[1]
    assert judge("a", "b") == [YES, NO]
    assert len(endpoint.bodies) == 2


def test_only_the_named_key_is_sent(judge, endpoint, monkeypatch):
    for name in ("OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
        monkeypatch.setenv(name, "not-for-this-endpoint")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "Authorization: not-for-this-endpoint\nX-Own: not-for-this-endpoint")
    monkeypatch.setenv("OPENAI_BASE_URL", f"{endpoint.url}/other")
    monkeypatch.setenv("JUDGE_KEY", f"{KEY}\n")
    judge("a")
    judge("b", api_key_env="JUDGE_KEY")
    assert [each.get("authorization") for each in endpoint.headers] == [None, f"Bearer {KEY}"]
    assert "not-for-this-endpoint" not in str(endpoint.headers)


@pytest.mark.parametrize(("value", "cause"), [("", "JUDGE_KEY is not set"), (f"{KEY}\né", "JUDGE_KEY holds a space")])
def test_a_key_that_cannot_be_sent_is_named_but_not_shown(judge, endpoint, monkeypatch, value, cause):
    monkeypatch.setenv("JUDGE_KEY", value)
    with pytest.raises(RewardError, match=cause) as raised:
        judge("a", api_key_env="JUDGE_KEY")
    assert KEY not in str(raised.value)
    assert not endpoint.bodies


@pytest.mark.parametrize("answer", [failing(401, f"{KEY[:12]}***"), failing(400, "x" * 385 + KEY), (200, KEY, {})])
def test_an_error_that_echoes_the_key_does_not_show_it(judge, endpoint, monkeypatch, answer):
    monkeypatch.setenv("JUDGE_KEY", KEY)
    endpoint.answer = lambda _: answer
    with pytest.raises(RewardError) as raised:
        judge("a", api_key_env="JUDGE_KEY")
    assert KEY[:10] not in str(raised.value)


@pytest.mark.slow
def test_mlx_lms_own_server_is_asked(chat_model, tmp_path):
    with closing(socket.socket()) as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    program = "import engine, mlx.core as mx; mx.disable_compile(); from mlx_lm.server import main; main()"
    command = [sys.executable, "-c", program, "--model", chat_model, "--host", "127.0.0.1", "--port", str(port)]
    options = {"model": str(chat_model), "args": {"max_tokens": 4}, "retries": 20}
    with (
        subprocess.Popen(command) as server,
        closing(Scorer(judged_settings(tmp_path, url=f"http://127.0.0.1:{port}/v1", **options))) as scorer,
    ):
        try:
            verdicts = verdicts_of(scorer, group_of(["a", "b", "c"]))
        finally:
            server.kill()
    assert [(score, reason.partition(".")[0]) for score, reason in verdicts] == [
        (None, "The judge ran out of tokens before it had finished")
    ] * 3
