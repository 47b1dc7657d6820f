import os
import subprocess

from engine.core.commands import command

WORDS = [
    "Application Support",
    "it's",
    '"$HOME" `id` !',
    "key=[1, 2]",
    "=ls",
    "",
    "第二",
    "a\nb\t\\'!\x1b1\u2028",
    "\udcff",
]


def test_a_shell_reads_back_every_word_of_a_command_that_is_one_printable_line():
    line = command("printf", r"%s\0", *WORDS)
    printed = subprocess.run(["bash", "-c", line], capture_output=True, check=True).stdout
    assert (line.isprintable(), os.fsdecode(printed).split("\0")[:-1]) == (True, WORDS)
