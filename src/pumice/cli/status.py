"""`pumice status`: what the daemon drives, and for whom."""

from contextlib import closing
from typing import Any

from pumice.cli.common import JsonOption, print_json
from pumice.cli.daemon import SocketOption


def _mib(size: int) -> str:
    return f"{size / 2**20:,.1f} MiB"


def _user(uid: int) -> str:
    import pwd

    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


def _print_client(client: dict[str, Any]) -> None:
    program = "".join(c if c.isprintable() else "?" for c in client["program"] or "?")
    print(
        f"{client['pid']:>8}  {_user(client['uid']):<12} {program:<16}{_mib(client['bytes']):>14}"
        f"{client['weights']:>9}{client['requests']:>10}{client['seconds']:>11.2f} s"
    )


def command(socket: SocketOption = None, as_json: JsonOption = False) -> None:
    """Show the daemon's device, clients and memory.

    Exits with 1 if no daemon answers.
    """
    from pumice.runtime.remote.connection import Connection

    with closing(Connection("status", socket)) as connection:
        status = {"socket": str(connection.path), **connection.greeting}
    if as_json:
        return print_json(status)
    driven, weights, limits = status["device"], status["weights"], status["limits"]
    print(f"Daemon   pumice {status['version']}, process {status['pid']}, at {status['socket']}")
    print(f"Device   {driven['description']}")
    print(
        f"Memory   {_mib(driven['bytes_allocated'])} on the device; "
        f"each client may hold {_mib(limits['client_memory'])}"
    )
    print(
        f"Weights  {weights['count']} resident in {_mib(weights['bytes'])}; "
        f"{weights['shared']} shared, which saves {_mib(weights['bytes_saved'])}"
    )
    print(f"Clients  {len(status['clients'])} of at most {limits['max_clients']}")
    if status["clients"]:
        print(
            f"\n{'PID':>8}  {'User':<12} {'Program':<16}{'Memory':>14}"
            f"{'Weights':>9}{'Requests':>10}{'Device time':>13}"
        )
    for client in status["clients"]:
        _print_client(client)
