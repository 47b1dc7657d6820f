"""What looks wrong with a run now, and what did before."""

from rich.text import Text

from sessions.diagnoses.findings import Finding, Onsets
from sessions.formatting.wording import printable
from tui.followed_run import FollowedRun
from tui.widgets.jobs import Job
from tui.widgets.language import say
from tui.widgets.page import Page


class DiagnosesPage(Page[None]):
    def __init__(self, run: FollowedRun) -> None:
        super().__init__()
        self._run = run
        self.job: Job[list[tuple[int, Finding]]] = Job(self, lambda job: [Onsets().replay(run.session, poll=job.poll)])

    def situation(self) -> object:
        return self._run.findings

    def draw(self) -> Text:
        self.frame.border_title = say("Diagnoses")
        self.frame.border_subtitle = say("train.pause_on pauses the run for any of them")
        now = {finding.name: _described(finding, "", "bold yellow") for finding in self._run.findings}
        earlier = [
            _described(finding, say("At step {step}, but no longer: ", step=step), "bold")
            for step, finding in reversed(self.job.result or [])
            if finding.name not in now
        ]
        phases = [f"{say(name)} {seconds:.2f} s" for name, seconds in self._run.seconds_by_phase.items()]
        timing = [Text(f"{say('time')}: {', '.join(phases)}", "dim")] if phases else []
        return Text("\n\n").join([*(now.values() or [Text(say("Nothing looks wrong now."))]), *earlier, *timing])


def _described(finding: Finding, lead: str, style: str) -> Text:
    problem, evidence, advice = map(printable, finding.sentences(say))
    return Text.assemble((lead + problem, style), (f" {finding.name}\n", "dim"), f"{evidence}\n→ {advice}")
