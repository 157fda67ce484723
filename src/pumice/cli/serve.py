"""`pumice serve`: a model behind OpenAI's HTTP API."""

import logging
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Annotated

import typer

from pumice.cli import models
from pumice.cli.common import DeviceOption, JsonOption, note, parse_size, print_json
from pumice.errors import PumiceError


def command(
    name: models.ModelArgument,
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
    adapter: models.AdapterOption = None,
    quant: models.QuantOption = None,
    calibration: models.CalibrationOption = None,
    share_8bit: models.ShareOption = None,
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Serve a language model to OpenAI's clients.

    It prints its address when it is ready, and runs until Ctrl-C or SIGTERM.
    """
    for package in ("fastapi", "uvicorn"):
        if find_spec(package) is None:
            raise PumiceError(
                f"Serving needs {package}. In pumice's clone, run: pip install '.[serve]'"
            )
    if api_key is not None and not (api_key and all("!" <= each <= "~" for each in api_key)):
        raise ValueError("--api-key must be printable ASCII, with no spaces, and not empty.")
    budget = None if cache_memory is None else parse_size("--cache-memory", cache_memory)
    from pumice.server.engine import Engine
    from pumice.server.keeper import Keeper
    from pumice.server.lifetime import Server
    from pumice.server.listener import base_url, is_loopback, listen
    from pumice.server.origins import Origins

    @contextmanager
    def load() -> Iterator[Engine]:
        with models.loaded(
            name,
            quant,
            device,
            adapter,
            calibration=calibration,
            share_8bit=share_8bit,
            cache_bytes=budget,
        ) as (model, folder):
            yield Engine(model, folder)

    origins = Origins(allow_origin or (), host)
    with listen(host, port) as listener:
        url, (address, port, *_) = base_url(listener), listener.getsockname()
        if api_key is None and not is_loopback(address):
            note(f"Warning: anyone who can reach {address} can use the model. Set --api-key.")

        def ready() -> None:
            if as_json:
                print_json({"model": name, "url": url, "port": port})
            else:
                print(f"Serving {name} at {url}", flush=True)

        with Keeper(load) as keeper:
            logging.basicConfig(format="%(message)s")
            logging.getLogger("pumice.serve").setLevel(logging.INFO)
            server = Server(
                keeper,
                name,
                api_key=api_key,
                origins=origins,
                parallel=parallel,
                max_queue=max_queue,
                ready=ready,
            )
            # The server takes Ctrl-C while it runs. Pressing again must not cut the cleanup short.
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            server.run([listener])
