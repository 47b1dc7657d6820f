"""The GSPO lab's four responses: each ratio against the clip band, under GSPO and under GRPO."""

from rich.cells import set_cell_size
from rich.console import Console
from rich.text import Text

from engine.core.records import Group
from sessions.formatting.wording import number, one_line
from tui.rollouts.cards import View
from tui.widgets.language import say
from tui.widgets.text import fitted

_RESPONSE_WIDTH = 18
_FIGURE_WIDTHS = 11, 17


def draw_lab(console: Console, group: Group, selected: int, width: int, height: int, view: View) -> Text:
    state, epsilon = group.columns, group.columns["epsilon"]
    band = max(5, (width - _RESPONSE_WIDTH - sum(_FIGURE_WIDTHS) - 4) // 2)
    widths = [band + figures + 2 for figures in _FIGURE_WIDTHS]
    ratios = [*state["ratios"], *(ratio for pair in state["grpo"]["ratios"] for ratio in pair)]
    reach = max(2 * epsilon, 0.1, *(abs(ratio - 1) for ratio in ratios))

    def row(first: Text, *halves: Text) -> Text:
        return Text().join(map(fitted, [first, *halves], [_RESPONSE_WIDTH, *widths]))

    values = {"updates": state["updates"], "low": 1 - epsilon, "high": 1 + epsilon}
    heading = say("Updates made: {updates}. The clip band is [{low:.2f}, {high:.2f}].", **values)
    lines = [
        Text(heading),
        row(
            Text(f"   {set_cell_size(say('reward'), 7)}{say('adv')}", "dim"),
            Text(say("GSPO: a ratio per response"), "bold"),
            Text(say("GRPO: a ratio per token"), "bold"),
        ),
    ]
    for index, rollout in enumerate(group.rollouts):
        details, pointer = rollout.details, "›" if index == selected else " "
        facts = f" {number(rollout.reward):>5} {number(rollout.advantage, '+z.2f'):>6}"
        halves = [([details["ratio"]], [details["flat"]]), (details["grpo_ratios"], details["grpo_flat"])]
        response = Text.assemble(pointer, (one_line(rollout.completion), "bold"), facts)
        bands = [_against_band(*half, bool(rollout.advantage), epsilon, reach, band) for half in halves]
        lines.append(row(response, *bands))
    for key, title in (("objective", "objective"), ("exact_expected_reward", "expected reward")):
        figures = [Text(number(each[key], "z.6f")) for each in (state, state["grpo"])]
        lines.append(row(Text(say(title), "dim"), *figures))
    lines.append(Text(say("● still pulls   ○ advantage 0: never pulls   ✕ flat: clipped, no gradient"), "dim"))
    return Text("\n", no_wrap=True).join(lines)


def _against_band(
    ratios: list[float], flat: list[bool], has_advantage: bool, epsilon: float, reach: float, width: int
) -> Text:
    def place(ratio: float) -> int:
        return round((ratio - 1 + reach) / (2 * reach) * (width - 1))

    low, high = place(1 - epsilon), place(1 + epsilon)
    cells = [("─", "") if low < cell < high else ("·", "dim") for cell in range(width)]
    cells[low], cells[high] = ("[", ""), ("]", "")
    for ratio, is_flat in zip(ratios, flat, strict=True):
        cells[place(ratio)] = ("○", "") if not has_advantage else ("✕", "bold red") if is_flat else ("●", "bold cyan")
    figures = "".join(f" {number(ratio, '.3f')}" for ratio in ratios)
    return Text.assemble(*cells, figures, (f" {say('flat')}" if has_advantage and any(flat) else "", "bold red"))
