"""Ollama's `Modelfile`: the run's prompt as a Go template, with its system prompt, sampling and stop texts.

Ollama reads no Jinja. The template is made from the text that the model's own puts between marked messages.
"""

import json
import re
from dataclasses import dataclass

from engine.core.records import Message
from engine.export import gguf_file
from engine.export.companions import end_tokens
from engine.export.gguf_file import refusal
from engine.methods.base import Sampling
from engine.models.policy import Policy
from engine.tokens.chat import Chat

FILE = "Modelfile"
# By default, Ollama cuts what is longer.
_OLLAMAS_CONTEXT = 4096
_MARK = "qZx7markxZq"
# Go's templates have no function for this. `slice $text 1` is one shorter than the text.
_TRIM = (
    '{{ range len $text }}{{ if le (slice $text 0 1) " " }}{{ $text = slice $text 1 }}'
    "{{ else }}{{ break }}{{ end }}{{ end }}"
    '{{ range len $text }}{{ $end := len (slice $text 1) }}{{ if le (slice $text $end) " " }}'
    "{{ $text = slice $text 0 $end }}{{ else }}{{ break }}{{ end }}{{ end }}"
)


@dataclass(frozen=True)
class Layout:
    """What stands between the messages of a prompt. `opening` holds the run's system prompt, or the model's own."""

    opening: str
    before_system: str
    after_system: str
    before_reply: str
    after_reply: str
    asking: str
    trims: bool


def modelfile(policy: Policy) -> str:
    settings, chat = policy.settings, policy.chat
    system, layout = settings.data.system, layout_of(chat, settings.data.system)
    sampling = settings.evaluation_sampling or Sampling(settings.evaluation_temperature, 0)
    # Ollama's defaults would filter the tokens, and punish those that repeat.
    parameters = {name: getattr(sampling, name) for name in ("temperature", "top_k", "top_p", "min_p")}
    if (longest := settings.data.max_prompt_length + sampling.max_length) > _OLLAMAS_CONTEXT:
        parameters["num_ctx"] = longest
    lines = [f"FROM ./{gguf_file.FILE}", f'TEMPLATE """{_template(layout, settings.data.instruction, chat)}"""']
    if system and _can_be_written(system):  # The template has it too.
        lines.append(f'SYSTEM """{system}"""')
    lines += [f"PARAMETER {name} {value}" for name, value in (parameters | {"repeat_penalty": 1}).items()]
    for stop in dict.fromkeys([*chat.tokenizer.convert_ids_to_tokens(end_tokens(policy)), *sampling.stop]):
        if not _can_be_written(stop):
            raise refusal(f"a Modelfile cannot hold the stop text {stop!r}")
        lines.append(f'PARAMETER stop """{stop}"""' if re.search(r'["\n]', stop) else f'PARAMETER stop "{stop}"')
    return "\n".join(lines) + "\n"


def layout_of(chat: Chat, system: str | None) -> Layout:
    def between(*roles: str, first: str | None = None) -> list[str]:
        texts = chat.render(_turns(first, [(role, _MARK) for role in roles]), True).split(_MARK)
        if len(texts) != len(roles) + 1:
            raise refusal("its chat template drops or repeats messages")
        return texts

    opening, asking = between("user", first=system)
    before_system, after_system, _ = between("system", "user")
    _, before_reply, after_reply, _ = between("user", "assistant", "user")
    trims = f" {_MARK} " not in chat.render(_turns(None, [("user", f" {_MARK} ")]), True)

    # A longer conversation shows a template that counts its turns, or that Tiller does not use as it stands.
    messages = [("user", "one"), ("assistant", "two"), ("user", "three"), ("assistant", "four"), ("user", "five")]
    text = f"{opening}one{before_reply}two{after_reply}three{before_reply}four{after_reply}five{asking}"
    tokens = chat.tokenizer.encode(text, add_special_tokens=not chat.has_turns)
    if tokens != chat.encode(_turns(system, messages)).token_ids:
        raise refusal("its chat template does more than put fixed text between messages")
    return Layout(opening, before_system, after_system, before_reply, after_reply, asking, trims)


def _turns(system: str | None, messages: list[tuple[str, str]]) -> list[Message]:
    first = [("system", system)] if system else []
    return [{"role": role, "content": text} for role, text in first + messages]


def _template(layout: Layout, instruction: str | None, chat: Chat) -> str:
    """As in Tiller, the instruction goes before the last message, and a model with no chat template sees only that."""
    trim, instruct = _TRIM if layout.trims else "", ""
    if instruction:
        size, given = len(instruction.encode()), _quoted(instruction)
        has_it = f"and (ge (len $text) {size}) (eq (slice $text 0 {size}) {given})"
        instruct = _action(f"if and $last (not ({has_it}))") + _action(f'$text = print {given} "\\n\\n" $text')
        instruct += "{{ end }}"
    lines = [
        "{{ if .System }}{{ $text := .System }}" + trim,
        _text(layout.before_system) + "{{ $text }}" + _text(layout.after_system),
        "{{ else }}" + _text(layout.opening) + "{{ end }}",
        "{{ range $i, $_ := .Messages }}{{ $last := eq (len (slice $.Messages $i)) 1 }}{{ $text := .Content }}",
        *([] if chat.has_turns else ["{{ if not $last }}{{ continue }}{{ end }}"]),
        '{{ if eq .Role "user" }}' + instruct + trim + "{{ $text }}",
        "{{ if $last }}" + _text(layout.asking) + "{{ else }}" + _text(layout.before_reply) + "{{ end }}",
        '{{ else if eq .Role "assistant" }}' + trim + "{{ $text }}",
        "{{ if not $last }}" + _text(layout.after_reply) + "{{ end }}",
        "{{ end }}{{ end }}",
    ]
    # `{{-` drops the line break before it.
    return "\n".join("{{-" + line.removeprefix("{{") for line in lines)


def _action(code: str) -> str:
    return "{{ " + code + " }}"


def _text(text: str) -> str:
    return _action(_quoted(text))


def _quoted(text: str) -> str:
    """As a Go string, so that quotes and braces stay text. Ollama drops what is unprintable, unless it is escaped."""
    written = json.dumps(text, ensure_ascii=False)
    return "".join(each if each.isprintable() else f"\\U{ord(each):08x}" for each in written)


def _can_be_written(text: str) -> bool:
    """Between triple quotes, where nothing can be escaped."""
    return text.replace("\n", "").isprintable() and '"""' not in text and not text.endswith('"')
