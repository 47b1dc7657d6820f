"""Chat templates with the habits of real families, on a tokenizer of single characters."""

import string

from engine.checking.rows import spans
from engine.core.control import Control
from engine.data.dataset import load_dataset
from engine.doctor.random_models import write_character_tokenizer
from engine.tokens.chat import Chat
from engine.tokens.sequences import encode_responses
from tests.builders.text import FIXTURES, bare_settings, write_rows

# The tokens that stop a reply, the first of which is the tokenizer's own, and then the other special ones.
HABITS = {
    "moves_system": (["</s>"], ["[ASK]", "[/ASK]", "[TOOLS]", "[/TOOLS]", "[CALLS]", "[RESULT]"]),
    "opens_think": (["<END>"], ["<U>", "<A>", "<call>"]),
    "own_closers": (["<done>", "<call>"], ["<open>", "<close>"]),
    "no_system": (["</turn>"], ["<turn>"]),
    "drops_roles": (["<|im_end|>"], ["<|im_start|>"]),
    "empty_think": (["<|im_end|>"], ["<|im_start|>"]),
}


def chat_with(folder, habit, template=None):
    ends, others = HABITS[habit]
    special = list(dict.fromkeys(["<unk>", "<s>", "</s>", *ends, *others]))
    vocabulary = {token: index for index, token in enumerate([*special, *string.printable])}
    template = template or (FIXTURES / "templates" / f"{habit}.jinja").read_text()
    write_character_tokenizer(folder, vocabulary, special, {"chat_template": template, "eos_token": ends[0]}, True)
    return Chat(folder, {"eos_token_id": [vocabulary[end] for end in ends]}, bare_settings())


def examples_of(source, method="sft", **data):
    changes = {"data.source": str(source), "data.holdout": 0, "method.name": method}
    settings = bare_settings(changes | {f"data.{key}": value for key, value in data.items()})
    return load_dataset(settings.data, Control(), settings.method).train.examples, settings.method


def shown(chat, folder, row, method="sft", **data):
    """The row as the model gets it, with what is trained in ⟦ ⟧. A pair gives two lines."""
    examples, method = examples_of(write_rows(folder / "rows.jsonl", [row]), method, **data)
    example = examples[0]
    if not example.responses:
        return chat.as_seen(chat.encode(examples.model_input(example), (), example.tools).token_ids)
    return "\n--\n".join(
        "".join(f"⟦{text}⟧" + f"×{weight:g}" * (weight != 1) if weight else text for text, weight in spans(chat, each))
        for each in encode_responses(chat, examples, example, (), method)
    )
