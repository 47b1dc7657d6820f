"""The `tiller` command: its subcommands, and how a failure becomes a message and an exit status."""

import functools
import os
import sys
from collections.abc import Callable
from importlib.metadata import version
from typing import Annotated, Any

import typer

from engine.core.errors import InputError, TillerError, explain
from sessions.formatting.wording import printable
from tiller.commands import doctor, housekeeping, new, reading, repairing, reporting, results, tasks, training
from tiller.commands.options import Language

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)

_COMMANDS: dict[str, Callable[..., None]] = {
    "new": new.new,
    "check": repairing.check,
    "run": training.run,
    "resume": training.resume,
    "open": training.open_session,
    "fork": training.fork,
    "pause": housekeeping.pause,
    "stop": housekeeping.stop,
    "list": housekeeping.list_sessions,
    "rename": housekeeping.rename,
    "note": housekeeping.note,
    "rm": housekeeping.remove,
    "prune": housekeeping.prune,
    "presets": housekeeping.list_presets,
    "tasks": tasks.tasks,
    "metrics": reading.metrics,
    "rollouts": reading.rollouts,
    "diagnose": repairing.diagnose,
    "explain": repairing.explain,
    "pin": repairing.pin,
    "pins": repairing.list_pins,
    "unpin": repairing.unpin,
    "rewards": repairing.list_rewards,
    "rescore": repairing.rescore_run,
    "compare": reading.compare_runs,
    "chat": results.chat,
    "eval": results.evaluate,
    "report": reporting.report,
    "export": results.export,
    "doctor": doctor.doctor,
}


def _reporting_errors(command: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(command)
    def guarded(*args: Any, **kwargs: Any) -> None:
        try:
            command(*args, **kwargs)
        except typer.Exit:
            raise
        except BrokenPipeError:  # As after `| head`. Python would complain again when it flushes at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        except KeyboardInterrupt:
            raise typer.Exit(1) from None
        except Exception as error:
            if os.environ.get("TILLER_TRACEBACK"):
                raise
            hint = "" if isinstance(error, TillerError) else "\nSet TILLER_TRACEBACK=1 to see where."
            print(f"error: {printable(explain(error))}{hint}", file=sys.stderr)
            raise typer.Exit(2 if isinstance(error, InputError) else 1) from None

    return guarded


@app.callback(invoke_without_command=True)
@_reporting_errors
def workbench(
    context: typer.Context,
    show_version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
    language: Language = None,
) -> None:
    """A terminal workbench for training on MLX. With no command, it opens on your runs and the presets."""
    if show_version:
        print(f"tiller {version('mlx-tiller')}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        training.show_app(None, train=False, language=language)
    elif language:  # Given before the command, it means the same as after.
        context.default_map = {context.invoked_subcommand: {"language": language}}


for _name, _command in _COMMANDS.items():
    app.command(_name)(_reporting_errors(_command))


def main() -> None:
    # Under an ASCII locale, as an SSH login may have, text is escaped and not an error.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    app(prog_name="tiller")
