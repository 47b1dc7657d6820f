"""The reward curves as they would read if the latest rewards had scored every step."""

from textual.dom import DOMNode

from sessions.rollouts.rescoring import Rescored, rescore
from sessions.store.revisions import Edit
from tui.followed_run import FollowedRun
from tui.history import EVALUATION, Series
from tui.widgets.jobs import Job


class Redrawn:
    def __init__(self, owner: DOMNode, run: FollowedRun) -> None:
        self.run, self.version = run, run.revision.reward_version
        self._since = next(each.first_step for each in run.revisions if each.reward_version == self.version)
        older = range(min(self._since - 1, run.steps_done), 0, -1)
        self.job = Job[Rescored](owner, lambda control: rescore(run.session, Edit(), older, control))
        self._made: tuple[object, dict[str, Series]] = (None, {})

    def series(self) -> dict[str, Series]:
        """Evaluations under earlier rewards are left out. Comparing, under `v`, scores those again."""
        stored, means = self.run.history.series, dict(self.job.items[0].means) if self.job.items else {}
        if (sizes := (len(means), len(stored["reward"].steps), len(stored[EVALUATION].steps))) != self._made[0]:
            made = {"reward": Series(), EVALUATION: Series()}
            for step in sorted(means):
                made["reward"].add(step, means[step][1])
            for key, series in made.items():
                for at, value in zip(stored[key].steps, stored[key].values, strict=True):
                    series.add(int(at), value if at >= self._since else None)
            self._made = sizes, made
        return self._made[1]
