"""What a run would train on, before it does: the report of `tiller check`, and its words."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from engine.core.control import Control
from engine.core.records import Metrics
from engine.settings import Settings
from presets import with_bundled_paths
from sessions.formatting.wording import describe_size, named_figures, number, one_line, printable

_LONGEST_SPAN, _LONGEST_SAMPLE = 1200, 80
SENTENCES = {
    "rows": "{rows} to train on, and {held_out_rows} held out.",
    "unused": "Other columns: {columns}",
    "unused_long": "The model never sees the long text in {columns}. To show it, set data.columns.context.",
    "encodings": "Read as {names}. If the text below is garbled, set data.encoding.",
    "sampled": "the completion",
    "thinks": "Thinking is on ({chosen_by}). To turn it off, set data.template_options.enable_thinking = false.",
    "does_not_think": "Thinking is off ({chosen_by}). To turn it on, set data.template_options.enable_thinking = true.",
    "template": "the template's default",
    "prompt": "Prompts: {least} to {most} tokens, {median:g} in the middle.",
    "whole": "With their responses: {least} to {most} tokens, {median:g} in the middle.",
    "answer": "Answers: {least} to {most} tokens, {median:g} in the middle.",
    "skipped": "{over} of {rows} are over {setting} = {limit}, and would be skipped.",
    "cut": "{over} of {rows} are over {setting} = {limit}. A completion as long would be cut.",
    "scores": "{name} × {weight:g}: the answer {0}, another row's {1}, nothing {2}",
    "wrong_wins": "In {wrong_wins} of {rows} rows, it prefers another row's answer to the right one.",
    "same": "It scores these three alike, as a reward for a format would. To try it, give --completion TEXT.",
    "sample": "Your completion scores {scores}, on row {row}, whose answer is {answer}: {completion}",
    "unanswered": "Your completion scores {scores}, on row {row}: {completion}",
    "memory": "About {estimate}, of {available} on this machine.",
    "too_large": "That is too much. Lower train.micro_batch_tokens, or choose a smaller or quantised model.",
    "responds": "A turn that calls no tool goes to respond. The model has at most {max_turns} turns.",
    "ends": "A turn that calls no tool ends the episode. The model has at most {max_turns} turns.",
    "sweep": "{count} runs. This is the first of them: {names}",
}
HEADINGS = (
    "Sweep",
    "Columns",
    "Episodes",
    "A row, with its trained tokens in ⟦ ⟧",
    "Tokens",
    "Rewards",
    "Memory",
    "A trial step",
)


def check_settings(settings: Settings, control: Control, samples: Sequence[str] = ()) -> Metrics:
    """`samples` are completions of the user's own, to score for the first row."""
    from engine.checking.report import check  # Loads MLX.

    return check(with_bundled_paths(settings), control, samples)


@dataclass(frozen=True)
class Line:
    text: str
    is_warning: bool = False


def describe_check(report: Metrics, translate: Callable[[str], str] = str) -> dict[str, list[Line]]:
    def line(key: str, values: Metrics, *more: str, is_warning: bool = False) -> Line:
        return Line(one_line(translate(SENTENCES[key]).format(*more, **values)), is_warning)

    sweep = [line("sweep", {"count": len(names), "names": ", ".join(names)})] if (names := report.get("sweep")) else []
    if "trial_step" in report:
        parts = [sweep, [], [], [], [], [], [], [Line(named_figures(report["trial_step"]))]]
        return {translate(heading): lines for heading, lines in zip(HEADINGS, parts, strict=True) if lines}

    columns = [Line(one_line(f"{role} ← {column}")) for role, column in report["columns"].items()]
    if unused := report["unused_columns"]:
        columns.append(line("unused", {"columns": ", ".join(unused)}))
    if long := report.get("unused_long_columns"):
        columns.append(line("unused_long", {"columns": ", ".join(long)}, is_warning=True))
    if encodings := report.get("encodings"):
        columns.append(line("encodings", {"names": ", ".join(encodings)}))
    columns.append(line("rows", report))
    episodes = []
    if environment := report.get("environment"):
        episodes = [each for tool in environment["tools"] for each in _schema(tool["function"])]
        episodes.append(line("responds" if environment["responds"] else "ends", environment))
    example = [Line(_marked(spans, translate(SENTENCES["sampled"]))) for spans in report["example"]["spans"]]
    if thinking := report.get("thinking"):
        chooser = translate(SENTENCES.get(thinking["chosen_by"], thinking["chosen_by"]))
        example.append(line("thinks" if thinking["on"] else "does_not_think", {"chosen_by": chooser}))
    tokens = []
    for part, lengths in report["tokens"].items():
        tokens.append(line(part, lengths))
        if lengths["over"]:
            tokens.append(line("cut" if part == "answer" else "skipped", lengths, is_warning=True))
    rewards = []
    for name, tried in report["rewards"].items():
        means = list(tried["means"].values())
        rewards.append(line("scores", tried | {"name": name}, *map(number, means)))
        if tried["wrong_wins"]:
            rewards.append(line("wrong_wins", tried, is_warning=True))
        if len(set(means)) == 1 and "samples" not in report:
            rewards.append(line("same", {}))
    for sample in report.get("samples", []):
        shown = {key: f"‘{str(sample[key])[-_LONGEST_SAMPLE:]}’" for key in ("answer", "completion")}
        shown["scores"] = f"{number(sample['reward'])} ({named_figures(sample['rewards'])})"
        rewards.append(line("unanswered" if sample["answer"] is None else "sample", sample | shown))
        notes = [(turn["name"], turn["content"]) for turn in sample["turns"] if turn["role"] == "tool"]
        notes += sample["printed"].items()
        rewards += [Line("    " + one_line(f"{name}: {text[:_LONGEST_SPAN]}")) for name, text in notes]
    memory = report["memory"]
    sizes = [line("memory", {key: describe_size(memory[key]) for key in ("estimate", "available")})]
    sizes.append(Line(", ".join(f"{translate(part)} {describe_size(size)}" for part, size in memory["parts"].items())))
    if memory["estimate"] > memory["available"]:
        sizes.append(line("too_large", {}, is_warning=True))
    parts = [sweep, columns, episodes, example, tokens, rewards, sizes, []]
    return {translate(heading): lines for heading, lines in zip(HEADINGS, parts, strict=True) if lines}


def _schema(function: Metrics) -> list[Line]:
    arguments = function["parameters"]["properties"]
    signature = ", ".join(f"{name}: {each.get('type', 'any')}" for name, each in arguments.items())
    described = [Line("    " + one_line(f"{name}: {each.get('description', '')}")) for name, each in arguments.items()]
    return [Line(one_line(f"{function['name']}({signature})  {function['description']}")), *described]


def _marked(spans: list[tuple[str | None, float]], sampled: str) -> str:
    def shown(text: str | None, weight: float) -> str:
        if text and len(text) > _LONGEST_SPAN:
            text = f"{text[: _LONGEST_SPAN // 2]} … {text[-_LONGEST_SPAN // 2 :]}"
        text = f"…{sampled}…" if text is None else printable(text)
        factor = "" if weight == 1 else f"×{weight:g}"
        return f"⟦{text}⟧{factor}" if weight else text

    return "".join(shown(*span) for span in spans)
