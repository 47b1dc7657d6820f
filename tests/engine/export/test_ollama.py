import json
import shutil

import pytest
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

from engine.core.control import Control
from engine.core.errors import InputError
from engine.core.records import Question
from engine.doctor.random_models import random_text_network, write_network
from engine.export.gguf_file import _WORDS, GgufFile
from engine.export.modelfile import layout_of, modelfile
from engine.models.load import load_policy
from engine.training.trying import _task
from sessions.store.session import Session
from tests.builders.text import SMALL, project_settings, with_template, write_model, write_project

SYSTEM = 'Say """ok""" or {{ .Prompt }} \\n "é"\n"""\nFROM nothing\u00a0"'
TRIMMING = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}\n{{ m.content | trim }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}assistant\n{% endif %}"
)
SLOWED = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


def policy_of(tmp_path, model, changes=None):
    settings = project_settings(tmp_path / "project", model, {"train.fast_paths": []} | (changes or {}))
    return load_policy(settings, Control(), with_images=False)


def test_the_file_holds_the_weights_and_the_modelfile_keeps_text_as_text(tmp_path, chat_model):
    import gguf
    import numpy as np

    from engine.export.whole_models import fused, model_weights

    policy = policy_of(tmp_path, chat_model, {"data.system": SYSTEM, "method.stop": ["\n\n"]})
    GgufFile(policy).write(model_weights(fused(policy.network)), "float32", tmp_path)
    stored = {each.name: each.data for each in gguf.GGUFReader(tmp_path / "model.gguf").tensors}
    queries = np.array(model_weights(fused(policy.network))["model.layers.1.self_attn.q_proj.weight"])
    assert np.array_equal(stored["blk.1.attn_q.weight"][:4], queries[[0, 16, 1, 17]])

    text = modelfile(policy)
    assert layout_of(policy.chat, SYSTEM).opening == f"<s>s:{SYSTEM}<|end|>u:"
    assert r"Say \"\"\"ok\"\"\" or {{ .Prompt }} \\n \"é\"\n\"\"\"\nFROM nothing\U000000a0\"" in text
    assert "\nFROM" not in text
    assert text.endswith('PARAMETER stop "</s>"\nPARAMETER stop "<|end|>"\nPARAMETER stop """\n\n"""\n')


@pytest.mark.parametrize("typed", ["one", "say\n\none"])
def test_a_chat_puts_the_instruction_first_and_once_as_the_modelfile_does(tmp_path, chat_model, typed):
    policy = policy_of(tmp_path, chat_model, {"data.instruction": "say"})
    prompt = _task(policy, Question(typed, "", 0, [], "")).prompt
    assert policy.chat.as_seen(prompt.token_ids) == "<s>u:say\n\none<|end|>a:"


def test_a_model_that_ollama_would_run_differently_is_refused(tmp_path):
    with pytest.raises(InputError, match="this one is gpt2"):
        GgufFile(policy_of(tmp_path, write_model(tmp_path / "gpt2", "gpt2")))
    counting = "{% for m in messages %}{{ loop.index }}:{{ m.content }}<|end|>{% endfor %}a:"
    with pytest.raises(InputError, match="does more than put fixed text"):
        modelfile(policy_of(tmp_path, with_template(write_model(tmp_path / "llama"), counting)))


def write_byte_model(folder, architecture, splitting, changes):
    """Its merges cross the places at which the splittings differ. It writes only letters, which Ollama can return."""
    merges = [("1", "2"), ("12", "3"), ("3", "4"), ("Ġ", "Ġ"), ("Ġ", "1"), (".", "."), ("'", "s"), ("Ċ", "Ċ")]
    texts = ["<unk>", "<s>", "</s>", "<|end|>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    vocabulary = {text: token for token, text in enumerate(texts)}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=splitting == r"\p{N}{1,3}"))
    words = pre_tokenizers.Split(Regex(_WORDS.replace("DIGITS", splitting)), "isolated")
    steps = [words if splitting else pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(False, True, not splitting)]
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    tokenizer.add_special_tokens(texts[:4])
    folder.mkdir()
    config = {"model_type": architecture, **SMALL, "vocab_size": len(texts) + 4, **changes}
    network = random_text_network(config)
    for token in range(config["vocab_size"]):
        if not (token < len(texts) and texts[token].isascii() and texts[token].isalpha()):
            network.lm_head.weight[token] = 0
    for layer in network.layers:  # Sharp attention makes the answer depend on the positions.
        layer.self_attn.q_proj.weight *= 4
    write_network(folder, network, config)
    tokenizer.save(str(folder / "tokenizer.json"))
    named = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(named | {"chat_template": TRIMMING}))
    return folder


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("ollama"), reason="Ollama is not on the PATH.")
@pytest.mark.parametrize(
    ("architecture", "splitting", "changes", "system"),
    [
        ("llama", r"\p{N}{1,3}", {"rope_scaling": SLOWED | {"original_max_position_embeddings": 64}}, SYSTEM),
        ("llama", "", {"attention_bias": True}, None),
        ("qwen2", r"\p{N}", {}, ' Reply as {"a": "b"}, and {{ end }}.\n\n  Be "brief".\n'),
        ("qwen3", r"\p{N}", {}, "Be brief."),
    ],
)
def test_ollama_reads_the_same_tokens_and_gives_the_same_answer(
    tiller, tmp_path, architecture, splitting, changes, system
):
    from benchmarks.ollama import AWKWARD, compared, serving

    model = write_byte_model(tmp_path / "model", architecture, splitting, changes)
    changes = {"data.system": system, "data.instruction": 'Say "{{é}}"', "train.steps": 1, "train.eval_every": 0}
    tiller("run", write_project(tmp_path, model, changes | {"train.learning_rate": 1e-2}), "--dir", tmp_path / "run")
    with serving() as ollama:
        results = compared(ollama, Session(tmp_path / "run"), [["a"], [AWKWARD], [" hi ", "yes", "and 1234?"]], 8)
    for result in results:
        assert result["answer"][0]
        assert {key: ours for key, (ours, _) in result.items()} == {key: its for key, (_, its) in result.items()}
