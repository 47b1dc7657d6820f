"""Joins a reply to a prompt so that the two hold one block of reasoning, whichever of them opens it."""

from dataclasses import dataclass

from engine.core.records import Message

# Templates and data sets disagree on the name.
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


def stated_reasoning(turn: Message) -> str:
    return next((text for key in REASONING_KEYS if isinstance(text := turn.get(key), str) and text.strip()), "")


@dataclass(frozen=True)
class ThinkTags:
    start: str
    end: str

    def block_ending(self, prompt: str) -> str:
        """The block that a prompt ends with, either open or closed with nothing in it. Some write only the close."""
        _, tag, rest = prompt.rpartition(self.start)
        if tag and rest.strip() in ("", self.end):
            return tag + rest
        _, tag, rest = prompt.rpartition(self.end)
        return tag + rest if tag and not rest.strip() else ""

    def opened_by(self, prompt: str) -> str:
        block = self.block_ending(prompt)
        return "" if self.end in block else block

    def with_reasoning(self, reply: str, turn: Message) -> str:
        """`reply` is the turn as its template wrote it, perhaps with the reasoning dropped."""
        written, tag, said = turn["content"].rpartition(self.end)
        reasoning = stated_reasoning(turn).strip() or written.strip().removeprefix(self.start).strip()
        if not reasoning or reply.count(reasoning) > said.count(reasoning):
            return reply
        gap = said[: len(said) - len(said.lstrip())]
        block = written + tag + gap if written.strip() else f"{self.start}\n{reasoning}\n{self.end}\n\n"
        opening = "" if block.lstrip().startswith(self.start) else f"{self.start}\n"
        return opening + block + reply.rpartition(self.end)[2].lstrip()

    def joined(self, prompt: str, reply: str, is_whole: bool = True) -> tuple[str, str]:
        """The prompt loses an empty block if the reply reasons. A whole reply closes a block that is open."""
        block, has_own = self.block_ending(prompt), reply.lstrip().startswith(self.start)
        if not block:
            return prompt, reply
        if self.end in block:
            return (prompt.removesuffix(block), reply) if has_own else (prompt, reply)
        if has_own:
            rest = reply.lstrip().removeprefix(block)
            return prompt, rest if reply.lstrip().startswith(block) else rest.removeprefix(self.start).lstrip()
        return prompt, f"\n{self.end}\n\n{reply.lstrip()}" if is_whole and self.end not in reply else reply
