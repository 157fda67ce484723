"""Rounding and cutting of sizes."""


def ceil_div(size: int, unit: int) -> int:
    return -(-size // unit)


def round_up(size: int, unit: int) -> int:
    return ceil_div(size, unit) * unit


def even_step(size: int, limit: int, unit: int = 1) -> int:
    """The multiple of `unit`, up to `limit`, that cuts `size` into fewest, most equal parts."""
    parts = ceil_div(size, limit - limit % unit)
    return round_up(ceil_div(size, parts), unit)


def cut(whole: range, step: int) -> list[range]:
    """Consecutive parts of length `step`. The last may be shorter."""
    return [range(start, min(start + step, whole.stop)) for start in whole[::step]]


def deal(size: int, hands: int, unit: int) -> list[range]:
    """At most `hands` parts of nearly equal length, which start on multiples of `unit`."""
    units = ceil_div(size, unit)
    hands = min(hands, units)
    edges = [min(size, ceil_div(units * hand, hands) * unit) for hand in range(hands + 1)]
    return [range(edges[hand], edges[hand + 1]) for hand in range(hands)]
