"""`pumice rerank`: documents in the order of their relevance to a query."""

from typing import Annotated

import typer

from pumice.cli import models
from pumice.cli.common import DeviceOption, JsonOption, print_json
from pumice.cli.embed import FileOption, QuantOption, TextsArgument, TruncateOption, read_texts
from pumice.cli.progress import ProgressBar


def command(
    name: models.ModelArgument,
    query: Annotated[str, typer.Argument(metavar="QUERY", help="What the texts are scored for.")],
    texts: TextsArgument = None,
    file: FileOption = None,
    truncate: TruncateOption = False,
    quant: QuantOption = None,
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Score texts for a query with a cross-encoder, the best first."""
    query, texts = models.typed_text(query), read_texts(texts, file)
    with models.loaded(name, quant, device, task="rerank") as (model, _):
        with ProgressBar("Scoring") as progress:
            scores = model.rerank(query, texts, truncate=truncate, progress=progress)
        order = sorted(range(len(texts)), key=lambda index: -scores[index])
        if as_json:
            results = [{"index": i, "score": float(scores[i]), "text": texts[i]} for i in order]
            print_json({"model": name, **models.device_facts(model), "results": results})
        else:
            for index in order:
                print(f"{scores[index]:8.3f}  {texts[index]}")
