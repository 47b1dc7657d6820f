"""Every stored rollout, narrowed as a query is typed."""

from itertools import islice

from rich.cells import set_cell_size
from rich.text import Text
from textual.binding import Binding
from textual.containers import Vertical
from textual.widgets import Input, OptionList

from sessions.formatting.wording import number, one_line, question
from sessions.rollouts.query_words import parse_query
from sessions.rollouts.search import Hit, has_episodes, has_tied, search
from sessions.store.session import Session
from tui.repair.diagnoses import ExplainPage
from tui.rollouts.transcript import ending_mark, in_a_line
from tui.widgets.jobs import Job
from tui.widgets.language import say
from tui.widgets.page import Options, Page, arrows

_PAGE, _LONGEST_LINE = 200, 300
SYNTAX = (
    "/regex/  step:10-20  bucket:NAME  reward:>0.5  adv:>2  {reward}tokens:<20  is:cut  not:tied  in:completion  "
    "in:held-out  same:12-0  sort:-reward"
)
EPISODE_SYNTAX = "  turns:>3  calls:0  errors:>0  errors:unparsed  tool:NAME  finish:turns"


class Browser(Page[tuple[str, Hit | None]]):
    """It ends with the query, and the rollout that was chosen."""

    BINDINGS = [
        Binding("enter", "choose", "go to it", priority=True),
        *arrows("↑↓", "move"),
        Binding("pagedown", "move(15)", show=False, priority=True),
        Binding("pageup", "move(-15)", show=False, priority=True),
        Binding("ctrl+o", "follow_prompt", "follow its prompt", priority=True),
        Binding("ctrl+g", "explain", "explain it", priority=True),
        Binding("escape", "leave", "close"),
    ]

    def __init__(self, session: Session, query: str) -> None:
        super().__init__()
        self._session, self._query = session, query
        self._entry, self._list = Input(query, compact=True), Options(compact=True)
        self._list.can_focus = False
        self.frame = Vertical(self._entry, self.text, self._list, classes="dialog")
        self._syntax = SYNTAX + EPISODE_SYNTAX if has_episodes(session) else SYNTAX
        self.job: Job[Hit] = self._start()

    def on_option_list_option_selected(self) -> None:
        self.action_choose()

    def action_leave(self) -> None:
        self.dismiss((self._entry.value, None))

    def action_choose(self) -> None:
        self.catch_up()
        if hit := self._highlighted:
            self.dismiss((self._entry.value, hit))

    def action_move(self, change: int) -> None:
        if self._list.option_count:
            self._list.highlighted = max(0, min((self._list.highlighted or 0) + change, self._list.option_count - 1))

    def on_option_list_option_highlighted(self, event: OptionList.OptionHighlighted) -> None:
        if event.option_index >= self._list.option_count - _PAGE // 4:
            self.job.want(max(_PAGE, event.option_index + _PAGE))

    def action_explain(self) -> None:
        def search(query: str | None) -> None:
            if query:
                self._entry.value = query

        self.app.push_screen(ExplainPage(self._session, self._entry.value), search)

    def action_follow_prompt(self) -> None:
        if hit := self._highlighted:
            held_out = "h" if parse_query(self._query).held_out else ""
            self._entry.value = f"same:{held_out}{hit.group.step}-{hit.group.group} "
            self._entry.action_end()

    def situation(self) -> None:
        if self._entry.value != self._query:
            self._query = self._entry.value
            self.job.cancel()
            self.job = self._start()
            self._list.clear_options()

    def draw(self) -> Text:
        job, shown = self.job, self._list.option_count
        self._list.add_options(map(_line, list(islice(job.items.copy(), shown, None))))
        if self._list.option_count and not shown:
            self._list.highlighted = 0
        self.frame.border_title = Text(f"{say('Search')} · {one_line(self._session.name)}")
        count = self._list.option_count
        self.frame.border_subtitle = say("{count} found" if job.is_done else "{count} so far", count=count)
        self._entry.placeholder = say("Type to search and filter.")
        heading = "".join(set_cell_size(say(name), width) for name, width in (("step", 8), ("reward", 9), ("adv", 7)))
        own = "".join(f"{name}:>0.5  " for name in self._session.settings.reward_names[-1:])
        advice = Text(one_line(job.error), "bold red") if job.error else Text(self._syntax.format(reward=own), "dim")
        return Text("\n").join([advice, Text(heading + say("prompt → completion"), "bold")])

    @property
    def _highlighted(self) -> Hit | None:
        return None if self._list.highlighted is None else self.job.items[self._list.highlighted]

    def _start(self) -> Job[Hit]:
        query = self._query
        return Job(self, lambda control: search(self._session, parse_query(query), control), _PAGE)


def _line(hit: Hit) -> Text:
    group, rollout = hit.group, hit.rollout
    advantage = "" if rollout.advantage is None else number(rollout.advantage, "+.2f")
    if has_tied(group):
        advantage = say("tied")
    asked = Text(one_line(question(group.prompt)[-_LONGEST_LINE:]), "dim")
    asked.truncate(26, overflow="ellipsis")
    return Text.assemble(
        f"{group.step:<7} {number(rollout.reward):<8} {set_cell_size(advantage, 7)}",
        asked,
        (" → ", "dim"),
        in_a_line(rollout)[:_LONGEST_LINE] if rollout.turns else one_line(rollout.completion[:_LONGEST_LINE]),
        ending_mark(rollout),
    )
