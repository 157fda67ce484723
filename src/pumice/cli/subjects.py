"""What `plan` and `bench` share: their subject, which is a matmul or a model, and its options."""

import re
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from pumice.host.types import Precision

MAX_SIDE = 1 << 24
MAX_TOKENS = 1 << 17

_DTYPES = ("int8", "int4", "float16", "bfloat16")

DtypeOption = Annotated[
    str | None,
    typer.Option("--dtype", metavar="|".join(_DTYPES), help="Of a matmul. Default: int8."),
]
QuantOption = Annotated[
    str | None,
    typer.Option("--quant", metavar="w8a8|w4a8|f16", help="Default: a pack's own, or w8a8."),
]
CoresOption = Annotated[
    int | None, typer.Option("--cores", metavar="N", min=1, max=3, help="Default: all.")
]
PromptOption = Annotated[
    int | None,
    typer.Option(metavar="N", min=1, max=MAX_TOKENS, help="Tokens to prefill. Default: 512."),
]
ContextOption = Annotated[
    int | None,
    typer.Option(metavar="N", min=1, max=MAX_TOKENS, help="Tokens before decoding. Default: 128."),
]


def sizes(words: list[str], what: str) -> tuple[int, int, int]:
    """Three sizes, as three words or as one with commas or an x between them."""
    parts = re.split(r"[\s,x]+", " ".join(words).strip())
    if len(parts) != 3 or not all(re.fullmatch(r"[0-9]{1,9}", part) for part in parts):
        raise ValueError(f"{what} takes three whole numbers, not {' '.join(words)!r}")
    first, second, third = map(int, parts)
    if not all(1 <= size <= MAX_SIDE for size in (first, second, third)):
        raise ValueError(f"each size in {what} must be from 1 to {MAX_SIDE}")
    return first, second, third


def is_model(words: list[str]) -> bool:
    return len(words) == 1 and not re.fullmatch(r"[0-9]+([,x][0-9]+)*", words[0])


def refuse_options(subject: str, **options: object) -> None:
    """Options that were given but mean nothing for this subject."""
    for name, value in options.items():
        if value is not None:
            raise ValueError(f"--{name.replace('_', '-')} doesn't apply to {subject}: drop it")


def precision(dtype: str | None, depth: int) -> "Precision":
    """The type of a matmul's operands. It refuses a depth that `matmul` would."""
    from pumice.graph.formats import format_of, product_formats
    from pumice.host.types import Precision

    if dtype is not None and dtype not in _DTYPES:
        raise ValueError(f"--dtype must be one of {', '.join(_DTYPES)}, not {dtype!r}")
    found = Precision[(dtype or "int8").upper()]
    product_formats(found.dtype, format_of(found.dtype), depth)
    return found


def lengths(prompt: int | None, context: int | None, limit: int, more: int) -> tuple[int, int]:
    """The prompt and the context, which `more` tokens follow. Defaults shrink to fit the model."""
    prompt, context = prompt or min(512, limit), context or max(1, min(128, limit - more))
    if (needed := max(prompt, context + more)) > limit:
        raise ValueError(
            f"that takes {needed} tokens, but the model's context holds {limit}: "
            "lower --prompt or --context"
        )
    return prompt, context
