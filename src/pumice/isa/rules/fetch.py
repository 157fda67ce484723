"""Hazards of command words, links and mapped memory, which are checked as the PC meets them."""

from pumice.isa.rules.table import Effect, Rule, Severity, declare


def _hang(name: str, problem: str) -> Rule:
    return declare(Rule(name, Severity.ERROR, Effect.HANG, problem))


MISSING_ENABLE = _hang("missing-enable", "the words fetched hold no command that starts the task")
MISSING_LINK = _hang("missing-link", "the task count reaches past the last link of the chain")
ZERO_AMOUNT = _hang("zero-amount", "a link in mid-chain has an amount of zero")
UNMAPPED_MEMORY = _hang("unmapped-memory", "the task reaches memory that is not mapped")

MISALIGNED_PROGRAM = declare(
    Rule(
        "misaligned-program",
        Severity.ERROR,
        Effect.HANG_OR_WRONG,
        "the task does not start on a 16-byte boundary",
    )
)
BAD_COMMAND = declare(
    Rule(
        "bad-command",
        Severity.ERROR,
        Effect.UNKNOWN,
        "a word names no register of its target, or starts a second task in one fetch",
    )
)
MISSING_MARKER = declare(
    Rule(
        "missing-marker",
        Severity.WARNING,
        Effect.RISK,
        "the marker that the manual asks for does not precede the enable",
    )
)
