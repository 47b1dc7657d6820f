"""What sandboxed code may use. Its seconds are counted in instructions, and so do not depend on the machine."""

INSTRUCTIONS_PER_SECOND = 10**10
MOST_MEMORY = 256 * 2**20
# Of the reply's functions, by one row's tests.
MOST_CALLS = 100_000
# For code that escapes the count: how many times its seconds it may take of the processor, and of the clock.
CPU_MARGIN, CLOCK_MARGIN = 5, 60


def too_slow(seconds: float) -> str:
    return f"it ran past its time limit of {seconds:g} s"
