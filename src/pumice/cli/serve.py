"""`pumice serve`: models behind the HTTP APIs of OpenAI and Ollama."""

import logging
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Annotated

import typer

from pumice.cli import models
from pumice.cli.common import (
    DeviceOption,
    JsonOption,
    note,
    parse_size,
    print_json,
    require_packages,
)


def command(
    names: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[MODEL]...",
            help="Folders, GGUF files, packs or names on the Hub. Default: all downloaded.",
        ),
    ] = None,
    host: Annotated[
        str, typer.Option("--host", metavar="ADDRESS", help="0.0.0.0 lets other machines in.")
    ] = "127.0.0.1",
    port: Annotated[
        int, typer.Option("--port", metavar="N", min=0, max=65535, help="0 takes a free one.")
    ] = 8000,
    api_key: Annotated[
        str | None,
        typer.Option(
            "--api-key", metavar="KEY", envvar="PUMICE_API_KEY", help="What clients must send."
        ),
    ] = None,
    allow_origin: Annotated[
        list[str] | None,
        typer.Option(
            "--allow-origin",
            metavar="ORIGIN",
            help="Let web pages from here in, such as http://localhost:3000. May repeat.",
        ),
    ] = None,
    parallel: Annotated[
        int,
        typer.Option("--parallel", metavar="N", min=1, max=16, help="Requests answered at once."),
    ] = 16,
    cache_memory: Annotated[
        str | None,
        typer.Option(
            "--cache-memory", metavar="SIZE", help="For running and cached prompts, such as 2G."
        ),
    ] = None,
    max_queue: Annotated[
        int,
        typer.Option("--max-queue", metavar="N", min=0, help="Requests that may wait their turn."),
    ] = 32,
    max_loaded: Annotated[
        int | None,
        typer.Option(
            "--max-loaded",
            metavar="N",
            min=1,
            help="Models in memory at once. Default: all that fit.",
        ),
    ] = None,
    draft: models.DraftOption = "lookup",
    adapter: models.AdapterOption = None,
    quant: models.QuantOption = None,
    calibration: models.CalibrationOption = None,
    share_8bit: models.ShareOption = None,
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Serve language models to OpenAI's and Ollama's clients.

    It prints its address when it is ready, and runs until Ctrl-C or SIGTERM.
    """
    require_packages("Serving", "fastapi", "uvicorn", "prometheus_client")
    if api_key is not None and not (api_key and all("!" <= each <= "~" for each in api_key)):
        raise ValueError("--api-key must be printable ASCII, with no spaces, and not empty.")
    budget = None if cache_memory is None else parse_size("--cache-memory", cache_memory)
    if adapter is not None and len(names or ()) != 1:
        raise ValueError(
            "--adapter goes with one model. To serve it beside others, use pumice pack."
        )
    models.calibration_of(quant, calibration, share_8bit)
    from pumice.host import heap
    from pumice.llm.folder import open_folder
    from pumice.runtime.opening import open_device
    from pumice.server.cards import Card, cards_of, stay_offline
    from pumice.server.keeper import Answerer, Place
    from pumice.server.lifetime import Server
    from pumice.server.listener import base_url, is_loopback, listen
    from pumice.server.origins import Origins
    from pumice.server.scorer import Scorer
    from pumice.server.table import Limits, Served, Table
    from pumice.server.writer import Writer

    @contextmanager
    def load(name: str, card: Card) -> Iterator[Answerer]:
        loaded = partial(models.loaded, name, card.quant, device, adapter, cache_bytes=budget)
        if card.task != "generate":
            with loaded(task=card.task) as (model, _):
                yield Scorer(model)
            return
        with (
            loaded(calibration=calibration, share_8bit=share_8bit) as (model, _),
            models.drafting(draft, model) as drafter,
        ):
            yield Writer(model, drafter)

    heap.share_between_threads()  # or a model that leaves would not give all its memory back
    origins = Origins(allow_origin or (), host)
    with listen(host, port) as listener:
        url, (address, port, *_) = base_url(listener), listener.getsockname()
        if api_key is None and not is_loopback(address):
            note(f"Warning: anyone who can reach {address} can use the model. Set --api-key.")
        with open_device(device) as npu:
            place = Place(npu.name, npu.emulated)
        cards = cards_of(names or [], adapter, quant, share_8bit, note)
        if draft not in ("lookup", "none"):
            if sum(card.task == "generate" for card in cards.values()) != 1:
                raise ValueError("A draft model goes with one language model. Name that one.")
            open_folder(draft).require_task("generate")
        stay_offline()
        rows = [Served(card, partial(load, name, card)) for name, card in cards.items()]

        def ready() -> None:
            listed = [card.name for card in cards.values()]
            if as_json:
                print_json({"model": next(iter(cards)), "models": listed, "url": url, "port": port})
            else:
                print(f"Serving {', '.join(listed)} at {url}", flush=True)

        with Table(rows, Limits(parallel, max_queue, max_loaded)) as table:
            logging.basicConfig(format="%(message)s")
            logging.getLogger("pumice.serve").setLevel(logging.INFO)
            if names:
                table.preload(rows[0])
            server = Server(table, place, api_key=api_key, origins=origins, ready=ready)
            # The server takes Ctrl-C while it runs. Pressing again must not cut the cleanup short.
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            server.run([listener])
