"""The loss curves as an SVG picture."""

import math
from collections.abc import Sequence

Curve = Sequence[tuple[int, float]]

_LEFT, _RIGHT, _TOP, _BOTTOM = 64, 696, 40, 352
_TICKS = 6


def loss_plot(training: Curve, held_out: Curve) -> str:
    points = [*training, *held_out]
    last = max(step for step, _ in points)
    losses = [loss for _, loss in points]
    rise = _round_step(max(max(losses) - min(losses), 0.01))
    levels = range(math.floor(min(losses) / rise), math.floor(max(losses) / rise) + 2)

    def x(step: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * step / last, 1)

    def y(loss: float) -> float:
        share = (loss / rise - levels[0]) / (len(levels) - 1)
        return round(_BOTTOM - (_BOTTOM - _TOP) * share, 1)

    parts = ['<rect width="100%" height="100%" fill="white"/>']
    for loss in (level * rise for level in levels):
        parts.append(f'<path d="M{_LEFT} {y(loss)}H{_RIGHT}" stroke="#ddd"/>')
        parts.append(_text(_LEFT - 8, y(loss) + 4, f"{loss:g}", "end"))
    for step in range(0, last + 1, math.ceil(_round_step(last))):
        parts.append(_text(x(step), _BOTTOM + 18, str(step), "middle"))
    parts.append(_text((_LEFT + _RIGHT) / 2, _BOTTOM + 38, "step", "middle"))
    parts.append(_text(_LEFT, _TOP - 16, "loss (nats per token)", "start"))

    curves = (("training", training, "#0072b2"), ("held out", held_out, "#d55e00"))
    for index, (name, curve, colour) in enumerate(curves):
        line = " ".join(f"{x(step)},{y(loss)}" for step, loss in curve)
        parts.append(f'<polyline points="{line}" fill="none" stroke="{colour}"/>')
        for step, loss in curve if len(curve) <= 50 else ():
            parts.append(f'<circle cx="{x(step)}" cy="{y(loss)}" r="3" fill="{colour}"/>')
        if curve:
            parts.append(_text(_RIGHT - 80 * index, _TOP - 16, name, "end", colour))
    frame = 'viewBox="0 0 720 400" font-family="sans-serif" font-size="13"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>', *parts, "</svg>\n"])


def _round_step(span: float) -> float:
    """1, 2 or 5 times a power of ten, which cuts `span` into a few parts."""
    power = 10.0 ** math.floor(math.log10(span / _TICKS))
    return next(factor * power for factor in (1, 2, 5, 10, 20) if factor * power * _TICKS >= span)


def _text(x: float, y: float, words: str, anchor: str, colour: str = "#333") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}" fill="{colour}">{words}</text>'
