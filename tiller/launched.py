"""What a command does when `mlx.launch` has started it on several machines."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import typer

from engine.trainer import Build, build_trainer


@contextmanager
def on_first_rank() -> Iterator[Build]:
    """How to build a trainer. On the other ranks this does their whole part, and ends the command."""
    if not _is_launched():
        yield build_trainer
        return
    from engine.ranks.network import Network  # Loads MLX.
    from engine.ranks.roles import follow, leading

    if (network := Network()).rank:
        follow(network)
        raise typer.Exit
    with leading(network) as build:
        yield build


def _is_launched() -> bool:
    """With one host, the ring's list of them is left empty."""
    hosts = os.environ.get("MLX_HOSTFILE")
    return "MLX_RANK" in os.environ and (hosts is None or Path(hosts).stat().st_size > 1)
