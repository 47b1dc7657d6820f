"""What a model library must do for a policy, and the fast paths that it may be told to take.

Axis letters: B sequences, T tokens, V vocabulary.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Protocol, Self

import mlx.core as mx
from mlx import nn

from engine.core.errors import InputError
from engine.models.memory.costs import TowerSize
from engine.models.passes.decoding import Decoder, RowCache
from engine.models.passes.output_head import OutputHead
from engine.models.passes.shared_prompt import CommonPrefix
from engine.models.weights.names import Config
from engine.settings import ModelSettings, Settings
from engine.tokens.chat import Chat
from engine.tokens.micro_batch import MicroBatch
from engine.tokens.prompt import Prompt

# What a model's code raises when it is called in a way that it does not support.
MODEL_ERRORS = (AttributeError, TypeError, ValueError, RuntimeError, LookupError, AssertionError)


@dataclass(frozen=True)
class FastPaths:
    """Each changes results only by rounding. With none, a pass reads whole sequences, as the libraries do."""

    # A prompt is read once for all of its completions. The next six build on it.
    prompt_sharing: bool = False
    # What a step's prompts all begin with is read once.
    common_prefix: bool = False
    # A group attends to one copy of its prompt's keys and values.
    shared_cache: bool = False
    # Rows leave a decoding batch and join another: new completions as old ones end, and the turns of episodes.
    refilling: bool = False
    # Given responses lie in one row, with no padding.
    packing: bool = False
    # Linear layers that share an input are one product, and so are their adapters' first halves.
    fused_projections: bool = False
    # The backward pass of attention, SwiGLU and the cache takes fewer operations, and keeps less.
    lean_gradients: bool = False
    # Quicker forms of `exp`, softmax, GELU and attention, on a CPU.
    cpu_math: bool = False

    @property
    def is_lean(self) -> bool:
        """Whether a backward pass has all that makes it smaller."""
        return self.lean_gradients and self.fused_projections


class Backend(Protocol):
    """The static methods serve any network of the library. An instance runs the passes of one."""

    library: ClassVar[str]
    prompts_per_pass: ClassVar[int | None] = None
    network: nn.Module
    output_head: OutputHead
    # Fixed inputs to try the model on. The prompt reaches every part of it.
    sample_tokens: list[int]
    sample_prompt: Prompt
    # Whether the network has, for now, the weights that the run began with.
    is_reference: bool = False

    def __init__(self, network: nn.Module, chat: Any, settings: Settings, trains: bool) -> None:
        self.network, self.output_head = network, OutputHead(network)
        self.sample_tokens = chat.encode("12+34= One, two, three, four, five, six, seven.").token_ids[-16:]
        self.sample_prompt = Prompt(self.sample_tokens)

    @staticmethod
    def build_network(config: Config, folder: Path | None = None, trust_remote_code: bool = False) -> nn.Module:
        """With random weights that are not yet computed."""

    @staticmethod
    def load_network(folder: Path, settings: ModelSettings) -> tuple[nn.Module, Config]:
        """With its config, in the precision that this device computes in."""

    @staticmethod
    def load_chat(folder: Path, network: nn.Module, config: Config, settings: Settings) -> Chat: ...

    @staticmethod
    def start_from_adapter(network: nn.Module, settings: Settings) -> Config:
        """Applies `model.adapter`, if there is one, and gives its config."""

    @staticmethod
    def make_trainable(network: nn.Module, settings: Settings) -> Config:
        """From `model.adapter`, if there is one. It gives the config of the adapter that trains."""

    @staticmethod
    def lacking_paths(network: nn.Module) -> set[str]:
        """The fast paths that are not written for such a network."""

    @staticmethod
    def logits(network: nn.Module, prompt: Prompt) -> mx.array:
        """(1, T, V), from one plain pass."""

    @staticmethod
    def tower_size(network: nn.Module, prompt: Prompt) -> TowerSize:
        return TowerSize()

    def for_probe(self, network: nn.Module) -> tuple[Self, list[Prompt]]:
        """A copy that runs this copy of the network, and two cheap prompts whose lengths differ."""

    def prefill(self, prompt: Prompt, common: CommonPrefix | None = None) -> Any:
        """The prefix that its completions continue, not yet evaluated. Only where prompts are shared."""

    def outputs(self, batch: MicroBatch, paths: FastPaths) -> mx.array:
        """The model's output for each target: (B, T, V), or hidden states while the output head is bypassed."""

    def decoders(
        self,
        prompts: list[Prompt],
        copies: int,
        between_prompts: Callable[[], None],
        room: int,
        paths: FastPaths,
        common: CommonPrefix | None = None,
    ) -> Iterator[Decoder]:
        """Batches that hold `copies` rows of each prompt, in order. Finish one before taking the next."""

    def resumed(self, rows: list[RowCache], unread: list[list[int]], room: int) -> Decoder:
        """One batch of rows that have left others. Each reads its own tokens before it writes."""

    def allowed(self, logits: mx.array) -> mx.array:
        """With the tokens that a completion may not hold made impossible."""
        return logits

    def configure(self, settings: Settings) -> None:
        """Take up changed live settings."""
        return

    def forget_images(self) -> None:
        """The features that are kept for later steps."""
        return

    def image_settings(self, settings: Settings) -> tuple[Config, Config]:
        """What the run changed in the configs of the image processor and of the processor."""
        return {}, {}


def unloadable(library: str, settings: ModelSettings, error: Exception) -> InputError:
    kind = f" with model.type = '{settings.type}'" if settings.type else ""
    return InputError(f"model.name: {library} cannot load {settings.name}{kind}: {cause_of(error)}")


def cause_of(error: Exception) -> str:
    hint = " (the setting is model.trust_remote_code)" if "trust_remote_code" in str(error) else ""
    return f"{error!s:.400}{hint}"
