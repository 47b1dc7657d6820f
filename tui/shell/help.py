"""What `?` and the command palette show."""

from rich.text import Text
from textual.binding import Binding

from tui.widgets.language import say
from tui.widgets.page import FRAME, Page
from tui.widgets.text import fitted

_SECTIONS = {
    "The run": {
        "space": "Pause, between tokens, or carry on.",
        ".": "Train one step, then pause.",
        "e": "Edit reward code and weights. An edit is tried before it applies.",
        "s": "Every setting. Those marked live can be changed now.",
        "E": "Is it really better? The gain, its cause, and what got worse.",
        "b": "Detach: the run goes on in the background, and `tiller resume` comes back to it.",
        "q": "Save and quit. `tiller resume` carries on from the same step. An attached run is asked about first.",
    },
    "Home": {
        "p": "Your runs and the presets. A run that is training goes on meanwhile.",
        "enter  o": "Resume a run, attach to it, or set a preset up; only look at a run.",
        "← →  n  T": "Go between the runs and the presets; make a new run from your own data, or on a task.",
        "/  S": "Filter the runs; sort them by the next column.",
        "R  N  D": "Rename a run; write a note on it; delete it.",
        "P  X": "Pause a live run, or carry it on; stop it.",
        "m  v  Q": "Mark runs; compare them, or a sweep's; train them in turn, in the background.",
    },
    "Rollouts": {
        "← →  enter": "Select a completion; open its group in full.",
        "↑ ↓  [ ]": "Previous and next group; previous and next step.",
        "g  l": "Go to the first step; follow the newest again, on the group whose rewards differ most.",
        "d": "Edits against the answer: in colour, with marks, or off.",
    },
    "Repairing": {
        "!": "What looks wrong, with the evidence and a next step.",
        "tab  ← →": "In the curves, move a cursor. The rollouts go to its step.",
        "/  w": "Search and filter every rollout; follow this prompt through training.",
        "x": "Why did it learn that? The phrases that grew, and their rewards. In a search, ctrl+g explains it.",
        "H": "The held-out prompts: which became right or wrong, and each through the evaluations.",
        "+ -  *": "Pin one completion above another; list the pins. Every preview checks them.",
        "i": "One completion, token by token, with what its rewards printed. y copies it.",
        "e  ctrl+g": "Preview an edit of the rewards on the stored groups.",
        "r  h": "Redraw the reward curves under the latest rewards; see and restore earlier ones.",
        "f": "Fork from a checkpoint, with other rewards or settings.",
        "t": "Chat with the model as it is and as it began, with each reply's scores.",
    },
    "The screen": {
        "c  a": "The next curves; smooth them. A vertical line marks an edit, and a flat curve is left out.",
        "tab  z": "Move to the next pane; let it fill the screen, or put it back.",
        "ctrl+t": "English or Chinese.",
        "ctrl+p": "The command palette, which also evaluates, exports and renames.",
    },
    "Reading it": {
        "adv": "How far above its group a completion scored. Training moves toward positive ones.",
        "tied": "Every completion in the group scored the same, so it teaches nothing.",
        "▁▄·█": "The step's groups, each as high as its mean reward. A dot is one that tied.",
        "[cut]": "The completion reached method.max_completion_length.",
        "margin": "How far a pair's chosen response is above its rejected one, in implicit reward.",
        "loss": "A group method's reads about 0 with one update a step. Watch the reward and gradient norm.",
        "buckets": "used: share of groups so far. score: how learnable it has lately been. "
        "prob: chance of the next draw. succ: recent success rate. pass@1: on held-out rows.",
    },
}
# The command palette's, by action.
COMMANDS = {
    "pause": ("Pause", "Hold between tokens, and save."),
    "resume": ("Resume", "Carry on training."),
    "step": ("Step", "Train one step, then pause."),
    "tool('edit_rewards')": ("Edit rewards", "Change reward code and weights."),
    "settings": ("Edit settings", "Change the learning rate, temperature and more."),
    "tool('diagnose')": ("Diagnoses", "What looks wrong, with the evidence and a next step."),
    "tool('search')": ("Search", "Search and filter every rollout."),
    "tool('fork')": ("Fork", "Fork from a checkpoint, with other rewards or settings."),
    "tool('versions')": ("Reward versions", "See and restore earlier rewards."),
    "tool('chat')": (
        "Chat with the model",
        "Chat with the model as it is and as it began, with each reply's scores.",
    ),
    "tool('explain')": ("Why did it learn that?", "Explain the phrases that grew, and which reward paid for them."),
    "tool('held_out')": ("Held-out prompts", "Which became right, and which became wrong."),
    "tool('pins')": ("Pins", "The pairs that the rewards must rank your way."),
    "evaluate": ("Evaluate", "Evaluate the last whole step on the held-out rows, now."),
    "tool('report')": ("Report", "Is it really better? The gain, its cause, and what got worse."),
    "tool('export')": ("Export", "Write the adapter, a whole model, rows or the metrics."),
    "manage('rename')": ("Rename", "Give the run another name."),
    "manage('note')": ("Note", "Write a note on the run."),
    "manage('remove')": ("Delete", "Delete the run, after asking."),
    "from_data": ("New run from my data", "Pick a file, a method, a model and rewards."),
    "from_task": ("New run on a task", "Pick from the library of tasks that need no data."),
    "smooth": ("Smooth the curves", "Lightly, heavily, or not at all."),
    "redraw": ("Redraw the curves", "Under the latest rewards, or as they were scored."),
    "checkpoint": ("Save a checkpoint", "Of the last whole step."),
    "library": ("Home", "Your runs and the presets."),
    "compare": ("Compare", "Set a sweep's runs, or the marked sessions, side by side."),
    "next_curves": ("Next curves", "Page through the curves."),
    "screen.zoom": ("Zoom", "Let the pane in focus fill the screen, or put it back."),
    "help": ("Help", "The keys, and how to read the panes."),
    "next_language": ("中文 / English", "Change the language."),
    "change_theme": ("Theme", "Change the colours."),
    "detach": ("Detach", "Leave the run going in the background."),
    "quit": ("Quit", "Save and leave."),
}


class HelpScreen(Page[None]):
    BINDINGS = [Binding("escape,question_mark,q", "dismiss", "close")]
    is_about_the_run = False

    def draw(self) -> Text:
        """Wrapped here, once. A table is laid out anew several times, which makes `?` feel slow."""
        self.frame.border_title, self.frame.border_subtitle = say("Help"), say("↑↓ scroll")
        rows = []
        for heading, entries in _SECTIONS.items():
            rows.append((Text.assemble((say(heading), "bold underline")), ""))
            for keys, meaning in entries.items():
                rows.append((Text(say(keys) if heading == "Reading it" else keys, "cyan"), say(meaning)))
        indent, lines = max(name.cell_len for name, _ in rows) + 1, []
        for name, meaning in rows:
            parts = Text(meaning).wrap(self.app.console, max(self.app.size.width - FRAME - indent, 2))
            for index, part in enumerate(parts):
                lines.append(Text.assemble(fitted("" if index else name, indent), part.plain.rstrip()))
        return Text("\n").join(lines)
