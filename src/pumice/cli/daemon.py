"""`pumice daemon`: one process that drives the NPU for all the others."""

import os
from pathlib import Path
from typing import Annotated

import typer

from pumice.cli.common import note, parse_size

SocketOption = Annotated[
    Path | None,
    typer.Option("--socket", metavar="PATH", help="Default: $PUMICE_SOCKET, else this user's own."),
]


def _bytes(size: str | None) -> int:
    if size is None:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") * 3 // 4
    return parse_size("--client-memory", size)


def command(
    socket: SocketOption = None,
    group: Annotated[
        str | None, typer.Option(metavar="NAME", help="Let this group's members connect too.")
    ] = None,
    client_memory: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="Each client's limit, as 2G. Default: 3/4 of the RAM."),
    ] = None,
    max_clients: Annotated[
        int, typer.Option(min=1, max=200, metavar="N", help="Refuse any more.")
    ] = 32,
    device: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="What to drive. Default: $PUMICE_DEVICE, else auto."),
    ] = None,
    cores: Annotated[
        int | None, typer.Option(min=1, max=3, metavar="N", help="NPU cores to use.")
    ] = None,
    strict: Annotated[bool, typer.Option("--strict", help="Make an emulator strict.")] = False,
) -> None:
    """Share the NPU between programs, which open the device "daemon".

    Runs until SIGTERM or Ctrl-C.
    """
    from pumice.daemon.listener import listening
    from pumice.daemon.server import Server
    from pumice.host import heap
    from pumice.runtime.opening import open_device, resolve
    from pumice.runtime.remote import address

    limit, path = _bytes(client_memory), address.named(socket) or address.own()
    if device == "daemon":
        raise ValueError("the daemon can't be its own client: give --device auto, or an emulator")
    name = resolve(device)  # $PUMICE_DEVICE may be daemon, for the sake of the clients
    heap.share_between_threads()  # so that a client's memory leaves with it
    with (
        listening(path, group) as listener,
        open_device("auto" if name == "daemon" else name, cores, strict) as npu,
    ):
        server = Server(npu, strict=strict, client_memory=limit, max_clients=max_clients)
        server.serve(listener, lambda: note(f"Serving {npu.describe()}, at {path}"))
