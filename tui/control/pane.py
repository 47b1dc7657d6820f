"""How often the agent took each action in its last step, and the terms of that step's loss."""

from rich.cells import cell_len, set_cell_size
from rich.text import Text

from engine.core.records import Metrics, action_names
from sessions.formatting.wording import number
from tui.buckets.pane import TablePane
from tui.followed_run import FollowedRun
from tui.widgets.language import say

_EIGHTHS = " ▏▎▍▌▋▊▉"
LOSS_TERMS = {
    "policy_loss": "policy",
    "value_loss": "value",
    "y_loss": "y",
    "z_loss": "z",
    "next_policy_loss": "next π",
}


class ActionsPane(TablePane):
    def show(self, run: FollowedRun | None, step: int | None) -> None:
        method = run.settings.method if run else None
        self.display = method is not None and method.layout == "episodes"
        if run and method and self.display:
            metrics, width = run.figures_at(step)[0], self.scrollable_content_region.width
            text = _actions_and_losses(metrics, method.subject, width) if metrics else Text()
            self.set_table(say("Actions · loss terms"), text)


def _bar(share: float, width: int) -> str:
    full, eighths = divmod(round(share * max(0, width - 1) * 8), 8)
    return set_cell_size(f" {'█' * full}{_EIGHTHS[eighths]}", width)


def _actions_and_losses(metrics: Metrics, environment: str, width: int) -> Text:
    shares = dict(zip(action_names(environment, len(metrics["actions"])), metrics["actions"], strict=True))
    room = max(0, width - 8)
    lines = [Text(set_cell_size(say("action"), max(0, width - 6)) + say("share"), "dim")]
    for name, share in shares.items():
        lines.append(Text.assemble(f"{name:>2}", (_bar(share, room), "cyan"), f"{share:5.0%}"))
    names = {key: say(name) for key, name in LOSS_TERMS.items()}
    widest = max(map(cell_len, names.values()))
    terms = [
        Text.assemble((set_cell_size(name, widest), "dim"), f" {number(metrics[key], '.4f'):<8} ")
        for key, name in names.items()
    ]
    across = max(1, width // terms[0].cell_len)
    lines += [Text().join(terms[start : start + across]) for start in range(0, len(terms), across)]
    return Text("\n", no_wrap=True).join(lines)
