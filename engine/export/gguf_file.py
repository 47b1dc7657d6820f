"""Writes a fused model as GGUF, for Ollama and llama.cpp.

Ollama can convert safetensors too, but it splits text by a default rule wherever it does not know the tokenizer.
"""

import json
import math
from pathlib import Path
from typing import Any

import gguf
import mlx.core as mx
import numpy as np

from engine.core.errors import InputError
from engine.export.companions import end_tokens
from engine.models.policy import Policy, Weights

FILE = "model.gguf"
_ARCHITECTURES = {"llama": gguf.MODEL_ARCH.LLAMA, "qwen2": gguf.MODEL_ARCH.QWEN2, "qwen3": gguf.MODEL_ARCH.QWEN3}
_FILE_TYPES = {
    "float32": gguf.LlamaFileType.ALL_F32,
    "float16": gguf.LlamaFileType.MOSTLY_F16,
    "bfloat16": gguf.LlamaFileType.MOSTLY_BF16,
}
_TENSOR_TYPES = {
    mx.float32: gguf.GGMLQuantizationType.F32,
    mx.float16: gguf.GGMLQuantizationType.F16,
    mx.bfloat16: gguf.GGMLQuantizationType.BF16,
}
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# llama.cpp knows each way of splitting text by a name. These are by their steps, and whether a known word skips merges.
_SPLITTINGS = {
    (("words and bytes",), False): "gpt-2",
    (("each digit", "words and bytes"), False): "smollm",
    ((_WORDS.replace("DIGITS", r"\p{N}"), "bytes"), False): "qwen2",
    ((_WORDS.replace("DIGITS", r"\p{N}{1,3}"), "bytes"), True): "llama-bpe",
}
_INTO_CHARACTERS = ((".",), (r"[\s\S]",))
# llama.cpp needs some merge. This one never applies, since no byte is spelled so.
_IDLE_MERGE = "\x01 \x01"
_USUAL_CONTEXT = 2048


def refusal(reason: str) -> InputError:
    return InputError(f"--as ollama: {reason}, so Ollama would not answer as Tiller does. Use --as fused.")


class GgufFile:
    """It refuses at once a model that llama.cpp would run or tokenise differently."""

    def __init__(self, policy: Policy) -> None:
        self._policy, self._type = policy, policy.config["model_type"]
        if self._type not in _ARCHITECTURES:
            raise refusal(f"Tiller converts {', '.join(_ARCHITECTURES)} models, and this one is {self._type}")
        self._shape: Any = policy.network.args
        self._head_size = (
            getattr(self._shape, "head_dim", None) or self._shape.hidden_size // self._shape.num_attention_heads
        )
        self._writer = gguf.GGUFWriter(None, self._type)
        self._describe_network()
        self._describe_tokenizer()

    def write(self, weights: Weights, precision: str, folder: Path) -> None:
        """It empties `weights`, so that memory holds one at a time."""
        writer = self._writer
        names = gguf.get_tensor_name_map(_ARCHITECTURES[self._type], self._shape.num_hidden_layers)
        tensors = self._rope_factors()
        for name in list(weights):
            if not (stored := names.get_name(name, (".weight", ".bias"))):
                raise refusal(f"llama.cpp has no place for the weight {name}")
            weight = self._in_rotary_order(name, weights.pop(name))
            tensors[stored] = weight if weight.ndim > 1 else weight.astype(mx.float32)
        writer.add_file_type(_FILE_TYPES[precision])
        for name, each in tensors.items():
            writer.add_tensor_info(name, each.shape, np.dtype(np.float32), each.nbytes, _TENSOR_TYPES[each.dtype])
        writer.write_header_to_file(folder / FILE)
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name in list(tensors):
            writer.write_tensor_data(np.array(mx.contiguous(tensors.pop(name)).view(mx.uint8)))
        writer.close()

    def _describe_network(self) -> None:
        shape, writer = self._shape, self._writer
        if set(getattr(shape, "layer_types", ())) - {"full_attention"} or getattr(shape, "rope_traditional", False):
            raise refusal(f"its attention is not that of llama.cpp's {self._type}")
        if self._rope_scaling not in ("default", "llama3" if self._type == "llama" else "default"):
            raise refusal(f"Tiller does not convert its rope scaling, {self._rope_scaling}")
        writer.add_name(Path(self._policy.settings.model.name).name)
        writer.add_block_count(shape.num_hidden_layers)
        writer.add_context_length(shape.max_position_embeddings or _USUAL_CONTEXT)
        writer.add_embedding_length(shape.hidden_size)
        writer.add_feed_forward_length(shape.intermediate_size)
        writer.add_head_count(shape.num_attention_heads)
        writer.add_head_count_kv(shape.num_key_value_heads)
        writer.add_key_length(self._head_size)
        writer.add_value_length(self._head_size)
        writer.add_rope_dimension_count(self._head_size)
        writer.add_rope_freq_base(shape.rope_theta)
        writer.add_layer_norm_rms_eps(shape.rms_norm_eps)
        writer.add_vocab_size(shape.vocab_size)

    def _describe_tokenizer(self) -> None:
        chat, writer = self._policy.chat, self._writer
        tokenizer = chat.tokenizer
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise refusal("its tokenizer is code of its own")
        # As it was loaded, since transformers may not follow tokenizer.json.
        described = json.loads(tokenizer.backend_tokenizer.to_str())
        splitting, vocabulary, merges = _as_byte_pairs(described)
        tokens = {token: (text, gguf.TokenType.NORMAL) for text, token in vocabulary.items()}
        for added in described["added_tokens"]:
            if added["lstrip"] or added["rstrip"] or added["single_word"]:
                raise refusal(f"its token {added['content']} depends on the spaces around it")
            kind = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
            tokens[added["id"]] = added["content"], kind
        listed = [tokens.get(each, (f"[PAD{each}]", gguf.TokenType.UNUSED)) for each in range(self._shape.vocab_size)]
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(splitting)
        writer.add_token_list([text for text, _ in listed])
        writer.add_token_types([kind for _, kind in listed])
        writer.add_token_merges(merges)
        if not (ends := end_tokens(self._policy)):
            raise refusal("its tokenizer names no end token")
        writer.add_eos_token_id(tokenizer.eos_token_id if tokenizer.eos_token_id in ends else ends[0])
        # A chat template writes its own first token.
        first = [] if chat.has_turns else tokenizer.encode("")
        if first not in ([], [tokenizer.bos_token_id]):
            raise refusal("its tokenizer puts more than a first token around a prompt")
        writer.add_bos_token_id(ends[0] if tokenizer.bos_token_id is None else tokenizer.bos_token_id)
        writer.add_add_bos_token(bool(first))
        writer.add_add_eos_token(False)
        if chat.has_turns and isinstance(tokenizer.chat_template, str):  # For programs that read no Modelfile.
            writer.add_chat_template(tokenizer.chat_template)

    @property
    def _rope_scaling(self) -> str:
        scaling = self._shape.rope_scaling or {}
        return str(scaling.get("type") or scaling.get("rope_type", "default"))

    def _rope_factors(self) -> Weights:
        """By how much Llama 3 slows each rotation: not at all if it is fast, and fully if it is slow."""
        if self._rope_scaling != "llama3":
            return {}
        scaling = self._shape.rope_scaling
        low, high = scaling.get("low_freq_factor", 1.0), scaling.get("high_freq_factor", 4.0)
        wavelengths = 2 * math.pi * self._shape.rope_theta ** (mx.arange(0, self._head_size, 2) / self._head_size)
        turns = scaling.get("original_max_position_embeddings", 8192) / wavelengths
        kept = mx.clip((turns - low) / (high - low), 0, 1)
        return {"rope_freqs.weight": 1 / ((1 - kept) / scaling["factor"] + kept)}

    def _in_rotary_order(self, name: str, weight: mx.array) -> mx.array:
        """llama.cpp's llama rotates neighbouring features together, where MLX pairs a head's two halves."""
        if self._type != "llama" or not (".q_proj." in name or ".k_proj." in name):
            return weight
        return weight.reshape(-1, 2, self._head_size // 2, *weight.shape[1:]).swapaxes(1, 2).reshape(weight.shape)


def _as_byte_pairs(tokenizer: dict[str, Any]) -> tuple[str, dict[str, int], list[str]]:
    """The name of its splitting, its vocabulary and its merges. One of single characters needs no merges."""
    model, steps = tokenizer["model"], _steps(tokenizer["pre_tokenizer"] or {"type": "none"})
    if (tokenizer["normalizer"] or {"type": "NFC"})["type"] != "NFC":
        raise refusal("its tokenizer rewrites text before it splits it")
    if model["type"] == "WordLevel" and steps in _INTO_CHARACTERS and all(map(str.isascii, model["vocab"])):
        # Byte-level vocabularies spell the space and the control characters from U+0100 on.
        spelling = {code: 0x100 + code for code in range(ord(" ") + 1)}
        return "gpt-2", {text.translate(spelling): token for text, token in model["vocab"].items()}, [_IDLE_MERGE]
    if model["type"] != "BPE" or not (splitting := _SPLITTINGS.get((steps, model["ignore_merges"]))):
        raise refusal("Tiller knows no tokenizer of llama.cpp's that splits text as this model's does")
    return splitting, model["vocab"], [" ".join(pair) for pair in model["merges"]]


def _steps(splitter: dict[str, Any]) -> tuple[str, ...]:
    match splitter:
        case {"type": "Sequence"}:
            return tuple(step for each in splitter["pretokenizers"] for step in _steps(each))
        case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}:
            return (pattern,)
        case {"type": "Digits", "individual_digits": True}:
            return ("each digit",)
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return ("words and bytes" if splitter["use_regex"] else "bytes",)
    return ("unknown",)
