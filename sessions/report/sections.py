"""A report in words: four questions, each with its answer in a sentence and then the evidence."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from engine.core.errors import Message
from engine.core.intervals import direction
from engine.core.records import Metrics
from sessions.diagnoses.explaining import PHRASE_HEADINGS, phrase_label
from sessions.diagnoses.findings import Finding
from sessions.diagnoses.phrases import Phrase
from sessions.editing.pins import SENTENCES as PIN_SENTENCES
from sessions.formatting.wording import interval, number
from sessions.report.division import CUT, REFUSED, RIGHT, STYLE, WRONG

# As `Message`, or the app's translation of it.
Say = Callable[..., str]
Table = list[list[str]]

KINDS = {
    RIGHT: "right",
    STYLE: "rewards for form alone",
    REFUSED: "right, in a refused form",
    CUT: "cut",
    WRONG: "wrong",
}
PROBLEMS = {
    "no rows": "That cannot be told: there are too few held-out rows. Give some with --data FILE.",
    "no reward": "That cannot be told: no reward says which replies are right. Add one with --set.",
    "no success": "That cannot be told: set train.success to the reward that means correct.",
}
GAINS = {
    "better": "It is better: held-out {figure} went from {before} for {start} to {after}, by {change}.",
    "worse": "It is worse: held-out {figure} went from {before} for {start} to {after}, by {change}.",
    "not shown": "No gain is shown: held-out {figure} went from {before} for {start} to {after}, by {change}.",
}
DIVISIONS = {
    "format": "Mostly format: {format:.0%} of the gain in {figure} is from replies' form or length, "
    "and {skill:.0%} from replies that were wrong.",
    "skill": "Mostly skill: {skill:.0%} of the gain in {figure} is from replies that were wrong, "
    "and {format:.0%} from replies' form or length.",
    "both": "Both: {format:.0%} of the gain in {figure} is from replies' form or length and {skill:.0%} from replies "
    "that were wrong, and these rows do not show which is more.",
}
# By the direction of pass@k.
WIDE_PASSES = {
    1: "pass@{k} rose too, by {change}: more rows pass within {k} tries.",
    0: "pass@{k} is not shown to have risen, at {change}: the gain may be only in passing at the first try.",
    -1: "pass@{k} fell, by {change}: fewer rows pass within {k} tries.",
}
DOUBTS = {
    "paid_for_worse": "held-out reward rose while pass@1 fell",
    "held_out": "training reward rose while the held-out figure fell",
    "length": "it rose with length alone",
    "judge_length": "the judge favours length",
    "pins": "it breaks a pin",
}
FLAWS = {"empty": "empty replies", "cut": "cut replies", "repeating": "repeating replies"}
CHOSEN = (
    "Step {step} was chosen as the best of {count} evaluations on these same rows, which flatters it. "
    "Test it on others with --data FILE."
)
_EXAMPLES_LOST = 5


@dataclass(frozen=True)
class Examples:
    """Each of the `rows` has a `prompt`, the replies `before` and `after`, and may have an `answer` and `images`."""

    title: str
    rows: list[Metrics]
    # The user's own are shown whole, even where there is little room.
    is_asked_for: bool = False


@dataclass
class Section:
    question: str
    answer: str
    tone: Literal["good", "bad", "plain"] = "plain"
    notes: list[str] = field(default_factory=list)
    # The first row of each is its heading.
    tables: list[Table] = field(default_factory=list)
    examples: list[Examples] = field(default_factory=list)


def sections_of(report: Metrics, say: Say = Message) -> dict[str, Section]:
    """By the part of the report that each is of."""
    return {
        "gain": _gain(report, say),
        "division": _division(report["division"], report["gain"], say),
        "general": _general(report["general"], say),
        "reward": _reward(report["reward"], report["method"], say),
    }


def title_of(report: Metrics, say: Say = Message) -> str:
    return say(
        "{run}: {method}, step {step} of {steps}", **{key: report[key] for key in ("run", "method", "step", "steps")}
    )


def _gain(report: Metrics, say: Say) -> Section:
    gain, asked = report["gain"], say("How much better?")
    if problem := gain.get("problem"):
        return Section(asked, say(PROBLEMS[problem]))
    stages, figure, verdict = gain["stages"], say(gain["figure"]), gain["verdict"]
    before, after = (number(stage["figure"]["value"]) for stage in (stages[0], stages[-1]))
    names = [_stage_name(stage, say) for stage in stages]
    start = say("the base model") if stages[0]["kind"] == "base" else names[0]
    answer = say(GAINS[verdict], figure=figure, start=start, before=before, after=after, change=_change(gain["change"]))
    section = Section(asked, answer, "good" if verdict == "better" else "bad" if verdict == "worse" else "plain")
    notes = section.notes
    if gain["rows_needed"]:
        notes.append(say("About {rows:,} rows would show a change of that size.", rows=_rounded(gain["rows_needed"])))
    elif verdict == "not shown":
        notes.append(say("The two are level on these rows, so no number of rows like them would show a gain."))
    if (gain["chosen_among"] or 0) > 1:
        notes.append(say(CHOSEN, step=report["step"], count=gain["chosen_among"]))
    if gain["trained_rows"]:
        notes.append(say("{count} of these rows were trained on, which flatters it.", count=gain["trained_rows"]))
    if stages[2:]:
        added = _change(stages[-1]["change_from_previous"])
        section.answer += " " + say("Since {previous}, the change is {change}.", previous=names[-2], change=added)
    if (reward := gain["reward"]) and gain["success"] and reward["change"]["value"] != gain["change"]["value"]:
        then, now = number(reward["before"]["value"]), number(reward["after"]["value"])
        total = "The total reward went from {before} to {after}, by {change}."
        notes.append(say(total, before=then, after=now, change=_change(reward["change"])))
    if overrides := ", ".join(f"{key} = {value}" for key, value in report["changes"].items()):
        notes.append(say("It was measured with {changes}.", changes=overrides))
    notes.append(_basis(gain, say))

    def table(title: str, levels: list[Metrics], changes: list[Metrics]) -> Table:
        rows = zip(names, levels, ["", *map(_change, changes)], strict=True)
        return [["", title, say("change")], *([name, interval(level, ".2f"), change] for name, level, change in rows)]

    section.tables.append(table(figure, [each["figure"] for each in stages], [each["change"] for each in stages[1:]]))
    if (k := _largest_k(gain)) != "1":
        levels, changes = [each["pass_at_k"][k] for each in stages], [each["gain_at_k"][k] for each in stages[1:]]
        section.tables.append(table(f"pass@{k}", levels, changes))
    for key, title in (("became_right", "Became right: {rows}"), ("became_wrong", "Became wrong: {rows}")):
        if (changed := gain.get(key)) and changed["rows"]:
            section.examples.append(Examples(say(title, rows=changed["rows"]), changed["examples"]))
    return section


def _basis(gain: Metrics, say: Say) -> str:
    parts = [say("{rows} rows, with 95% intervals. Changes are paired by row.", rows=gain["rows"])]
    for k, sampling in zip(("1", _largest_k(gain)), gain["sampling"], strict=False):
        figure = f"pass@{k}" if gain["sampling"][1:] else say("Each row")
        parts.append(
            say("{figure} has {samples} samples at temperature {temperature:g}.", figure=figure, **sampling)
            if sampling["temperature"]
            else say("{figure} is greedy.", figure=figure)
        )
    if gain["success"]:
        parts.append(say("A reply passes by {success}.", success=gain["success"]))
    if gain["skipped_rows"]:
        parts.append(say("{count} rows are too long for the model.", count=gain["skipped_rows"]))
    return " ".join(parts)


def _division(division: Metrics, gain: Metrics, say: Say) -> Section:
    asked = say("Was it skill or format?")
    if problem := division.get("problem"):
        return Section(asked, say(PROBLEMS[problem]))
    section, figure = Section(asked, say("No gain is shown, so there is none to divide.")), say(division["figure"])
    if verdict := division["verdict"]:
        share = round(division["format_share"], 2)
        section.answer = say(DIVISIONS[verdict], figure=figure, format=share, skill=1 - share)
        parts = {key: _change(division[key]) for key in ("format", "skill")}
        section.notes.append(say("Format gave {format}, and skill {skill}.", **parts))
    if (k := _largest_k(gain)) != "1":
        change = gain["stages"][-1]["gain_at_k"][k]
        sentence = WIDE_PASSES[direction(change)]
        if gain["verdict"] != "better" and direction(change) >= 0:
            sentence = "pass@{k} changed by {change}."
        section.notes.append(say(sentence, k=k, change=_change(change)))
    rows = [
        [
            say(name),
            *(f"{division[side][kind]:.0%}" if kind in division[side] else "" for side in ("before", "after")),
            f"{division['parts'][kind]:+z.3f}" if kind in division["parts"] else "",
        ]
        for kind, name in KINDS.items()
        if kind in division["before"] or division["parts"].get(kind)
    ]
    heading = [say("replies"), say("before"), say("after"), say("change in {figure}", figure=figure)]
    section.tables.append([heading, *rows, [say("total"), "", "", f"{division['gain']['value']:+z.3f}"]])
    return section


def _general(general: Metrics, say: Say) -> Section:
    section = Section(say("What got worse?"), "")
    if own := general["own"]:
        section.examples.append(Examples(say("Your prompts"), own, is_asked_for=True))
    if general["problem"]:
        section.answer = say("That cannot be told. {problem}", problem=say(general["problem"]))
        return section
    before, after, by_kind = general["before"], general["after"], general["by_kind"]
    then, now, change = number(before["accuracy"]["value"]), number(after["accuracy"]["value"]), general["change"]
    overall = say(
        "General accuracy went from {before} to {after}, by {change}.", before=then, after=now, change=_change(change)
    )
    losses = [say("accuracy") + f" ({then} → {now})"] if "accuracy" in general["worse_in"] else []
    losses += [
        f"{say(kind)} ({number(by_kind[kind]['before'])} → {number(by_kind[kind]['after'])})"
        for kind in general["worse_kinds"]
    ]
    losses += [
        f"{say(FLAWS[key])} ({before[key]:.0%} → {after[key]:.0%})" for key in FLAWS if key in general["worse_in"]
    ]
    if general["worse"]:
        section.answer, section.tone = (
            say("It is worse on general prompts, in {losses}.", losses=", ".join(losses)),
            "bad",
        )
        section.notes += [overall, say("To keep what it knew, train again with train.replay = 0.1.")]
    else:
        section.answer, section.tone = say("Nothing is shown to be worse. {overall}", overall=overall), "good"
    section.notes += [
        say("It has drifted from the base model by a KL of {kl} a token.", kl=number(general["kl"], "z.3f")),
        say("{count} model-written prompts, without the task's system prompt.", count=general["prompts"]),
    ]
    section.tables.append(
        [
            ["", say("base model"), say("result")],
            [say("accuracy"), interval(before["accuracy"], ".2f"), interval(after["accuracy"], ".2f")],
            *([f"· {say(kind)}", number(each["before"]), number(each["after"])] for kind, each in by_kind.items()),
            *([say(name), f"{before[key]:.0%}", f"{after[key]:.0%}"] for key, name in FLAWS.items()),
        ]
    )
    if lost := general["lost"]:
        section.examples.append(Examples(say("Became wrong: {rows}", rows=len(lost)), _spread(lost)))
    return section


def _reward(reward: Metrics, method: str, say: Say) -> Section:
    section = Section(
        say("Can the reward be trusted?"), say("It is too early to tell: most diagnoses need five steps.")
    )
    if reward["doubts"]:
        doubts = "; ".join(say(DOUBTS[each]) for each in reward["doubts"])
        section.answer, section.tone = say("No: {doubts}.", doubts=doubts), "bad"
    elif reward["trusted"]:
        section.answer, section.tone = (
            say("Nothing speaks against it: no diagnosis or pin shows it being exploited."),
            "good",
        )
    elif not reward["rewards"]:
        section.answer = say("{method} trains on no reward, so there is none to exploit.", method=method)
    for each in reward["diagnoses"]:
        since = say("From step {step}:" if each["lasts"] else "From step {step}, but no longer:", step=each["step"])
        section.notes.append(" ".join([since, *Finding(each["name"], each["values"]).sentences(say)]))
    if pins := reward["pins"]:
        broken = [each for each in pins if not each["holds"]]
        section.notes.append(say(PIN_SENTENCES[bool(broken)], broken=len(broken), count=len(pins)))
        section.tables.append(
            [[say("pin"), say("should beat"), say("reward"), ""], *(_pin_row(each, say) for each in pins)]
        )
    if phrases := reward["phrases"]:
        section.tables.append([list(map(say, PHRASE_HEADINGS)), *(_phrase_row(each, say) for each in phrases)])
    elif reward["rewards"]:
        section.notes.append(say("No phrase has grown by more than chance."))
    return section


def _pin_row(pin: Metrics, say: Say) -> list[str]:
    sides = (f"‘{pin[side]['completion'][:24]}’" for side in ("better", "worse"))
    rewards = f"{number(pin['better_reward'])}, {number(pin['worse_reward'])}"
    return [*sides, rewards, say("holds" if pin["holds"] else "broken")]


def _phrase_row(grown: Metrics, say: Say) -> list[str]:
    phrase = Phrase(grown["text"], grown["pattern"], grown["before"], grown["after"])
    payer = f"{grown['paid_by']} {number(grown['paid'], '+.3g')}" if grown["paid_by"] else ""
    return [phrase_label(phrase, say), f"{phrase.before:.0%} → {phrase.after:.0%}", str(grown["took_off"] or ""), payer]


def _stage_name(stage: Metrics, say: Say) -> str:
    if stage["kind"] == "base":
        return say("{name} (base)", name=stage["name"])
    return (
        stage["name"] if stage["step"] is None else say("{name}, step {step}", name=stage["name"], step=stage["step"])
    )


def _largest_k(gain: Metrics) -> str:
    return max(gain["stages"][-1]["pass_at_k"], key=int, default="1")


def _change(change: Metrics) -> str:
    """With a third digit wherever two would hide which side of 0 an end is on."""
    is_near_zero = any(0 < abs(each) < 0.005 for each in change.values())
    return interval(change, "+z.3f" if is_near_zero else "+z.2f")


def _rounded(rows: int) -> int:
    """Up, to two digits."""
    unit: int = 10 ** max(0, len(str(rows)) - 2)
    return -(-rows // unit) * unit


def _spread(rows: list[Metrics]) -> list[Metrics]:
    """A few from all over, since the check lists its prompts by kind."""
    return rows[:: -(-len(rows) // _EXAMPLES_LOST)]
