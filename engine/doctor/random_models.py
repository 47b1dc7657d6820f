"""Writes model folders with random weights, of any architecture, precision and packing. Nothing is downloaded."""

import json
from collections.abc import Callable
from pathlib import Path

import mlx.core as mx
from mlx import nn
from mlx.utils import tree_flatten
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors

from engine.models.text.backend import TextBackend
from engine.models.weights.names import Config
from engine.models.weights.precision import FLOAT_TYPES


def random_text_network(config: Config) -> nn.Module:
    mx.random.seed(0)
    return TextBackend.build_network(config)


def random_vision_network(config: Config) -> nn.Module:
    from engine.models.vision.backend import VisionBackend  # Takes seconds.

    mx.random.seed(0)
    network = VisionBackend.build_network(config)
    # Some matrices start as a constant, such as a router's, which would leave their layer untested.
    network.apply(lambda w: 0.1 * mx.random.normal(w.shape) if w.ndim > 1 and w.min() == w.max() else w)
    return network


def write_network(
    folder: Path, network: nn.Module, config: Config, packs: Callable[[str], bool] = lambda name: True
) -> None:
    """In the config's `dtype`, and with its `quantization` for each layer that `packs` and the group size allow."""
    if "dtype" in config:
        network.set_dtype(FLOAT_TYPES[config["dtype"]])
    if packing := config.get("quantization"):

        def is_packed(name: str, module: nn.Module) -> bool:
            return (
                hasattr(module, "to_quantized") and not module.weight.shape[-1] % packing["group_size"] and packs(name)
            )

        nn.quantize(network, **packing, class_predicate=is_packed)
    weights = dict(tree_flatten(network.parameters()))
    mx.save_safetensors(str(folder / "model.safetensors"), weights, metadata={"format": "mlx"})
    (folder / "config.json").write_text(json.dumps(config))


def write_character_tokenizer(
    folder: Path, vocabulary: dict[str, int], special: list[str], config: Config, adds_bos: bool = False
) -> None:
    """`<s>`, `</s>` and `<unk>` must be among the special tokens. `config` is added to the tokenizer's own."""
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated")
    if adds_bos:
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", vocabulary["<s>"])])
    tokenizer.decoder = decoders.Fuse()
    tokenizer.add_special_tokens(special)
    tokenizer.save(str(folder / "tokenizer.json"))
    usual = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<s>",
        "eos_token": "</s>",
        "unk_token": "<unk>",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(usual | config))


def chat_template(image: str) -> str:
    """It writes each turn after its role's first letter, and each image as `image`."""
    return (
        "<s>{% for m in messages %}{{ m.role[0] }}: {% if m.content is string %}{{ m.content }}{% else %}"
        "{% for part in m.content %}{% if part.type == 'image' %}" + image + "{% else %}{{ part.text }}{% endif %}"
        "{% endfor %}{% endif %}<|end|>{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
    )
