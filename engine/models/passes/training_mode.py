"""The state that a network must be in for its gradient to be taken."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from mlx import nn

from engine.models.memory.checkpointing import checkpointed
from engine.models.passes.gated_delta import chunked_gated_delta
from engine.models.passes.packing import packed_attention
from engine.models.passes.shared_cache import one_copy_attention


@contextmanager
def training_mode(network: nn.Module, with_checkpoints: bool = False) -> Iterator[None]:
    """Outside it, recurrent layers use Metal kernels that have no gradient."""
    network.train()
    try:
        with (
            chunked_gated_delta(),
            one_copy_attention(),
            packed_attention(),
            checkpointed(network) if with_checkpoints else nullcontext(),
        ):
            yield
    finally:
        network.eval()
