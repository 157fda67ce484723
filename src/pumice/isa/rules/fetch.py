"""Hazards of command words, links and mapped memory, which are checked as the PC meets them."""

from pumice.isa.rules.table import Effect, Rule, Severity


def _error(name: str, problem: str, effect: Effect = Effect.HANG) -> Rule:
    return Rule(name, Severity.ERROR, effect, problem)


MISSING_ENABLE = _error("missing-enable", "the words fetched hold no command that starts the task")
MISSING_LINK = _error("missing-link", "the task count reaches past the last link of the chain")
ZERO_AMOUNT = _error("zero-amount", "a link in mid-chain has an amount of zero")
UNMAPPED_MEMORY = _error("unmapped-memory", "the task reaches memory that is not mapped")
MISALIGNED_PROGRAM = _error(
    "misaligned-program", "the task does not start on a 16-byte boundary", Effect.HANG_OR_WRONG
)
BAD_COMMAND = _error(
    "bad-command",
    "a word names no register of its target, or starts a second task in one fetch",
    Effect.UNKNOWN,
)
MISSING_MARKER = Rule(
    "missing-marker",
    Severity.WARNING,
    Effect.RISK,
    "the marker that the manual asks for does not precede the enable",
)
