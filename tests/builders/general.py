"""A tiny model whose tokenizer can spell the general prompts, with a token for each of their words."""

import re
import string

from tokenizers import Regex, Tokenizer, pre_tokenizers

from engine.doctor.random_models import random_text_network, write_character_tokenizer, write_network
from engine.general.prompts import check_items, replay_prompts
from tests.builders.text import ARCHITECTURES, SMALL, SPECIAL, TEMPLATE

PIECE = r" ?[A-Za-z]+|[\s\S]"


def write_literate_model(folder, architecture="llama", template=TEMPLATE, **changes):
    folder.mkdir(exist_ok=True)
    texts = [*(item.prompt for item in check_items()), *replay_prompts(), "say ab abab ababab think"]
    pieces = {piece for text in texts for piece in re.findall(PIECE, f"{text}\n {text}")} | {*string.printable, "think"}
    vocabulary = {token: index for index, token in enumerate([*SPECIAL, *sorted(pieces)])}
    config = {"model_type": architecture, **SMALL, **ARCHITECTURES[architecture], "vocab_size": len(vocabulary)}
    write_network(folder, random_text_network(config), config | changes)
    write_character_tokenizer(folder, vocabulary, SPECIAL, {"chat_template": template} if template else {}, True)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(PIECE), "isolated")
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder
