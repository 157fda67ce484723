"""Starting, finding and stopping the daemon, and what its clients see of that."""

import configparser
import contextlib
import gc
import grp
import json
import os
import shlex
import shutil
import signal
import socket
import stat
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support import workloads
from support.daemons import TESTS, Daemon
from support.numbers import error, product, random
from support.processes import wait_until

import pumice
from pumice.cli import main
from pumice.daemon.listener import listening
from pumice.runtime.remote import address, connection, protocol

A, B = random((4, 256), np.int8), random((256, 512), np.int8)
UNIT = TESTS.parent / "packaging" / "pumice.service"


@pytest.fixture
def folder(monkeypatch):
    """A short path, which also holds both default sockets."""
    with tempfile.TemporaryDirectory(prefix="pumice-") as name:
        monkeypatch.delenv("PUMICE_SOCKET")
        monkeypatch.setenv("XDG_RUNTIME_DIR", name)
        monkeypatch.setattr(address, "SYSTEM", Path(name, "system", "daemon.sock"))
        yield Path(name)


def refusal(capsys, *arguments):
    assert main(list(map(str, arguments))) in (1, 2)
    (line,) = capsys.readouterr().err.splitlines()
    return line


def test_the_socket_is_private_from_its_first_moment(folder, monkeypatch):
    path, modes, real = folder / "socket", [], socket.socket.bind

    def bind(self, name):
        real(self, name)
        modes.append(stat.S_IMODE(path.stat().st_mode))

    monkeypatch.setattr(socket.socket, "bind", bind)
    mask = os.umask(0)
    try:
        for group, mode in ((None, 0o600), (grp.getgrgid(os.getgid()).gr_name, 0o660)):
            with listening(path, group):
                assert (stat.S_IMODE(path.stat().st_mode), path.stat().st_gid) == (
                    mode,
                    os.getgid(),
                )
            assert not path.exists()
    finally:
        os.umask(mask)
    assert modes == [0o600, 0o600]


@pytest.mark.skipif(os.geteuid(), reason="only root can become another user")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize(
    ("group", "groups", "admitted"),
    [(None, [4321], False), ("4321", [], False), ("4321", [4321], True)],
)
def test_another_user_needs_the_named_group(folder, group, groups, admitted):
    folder.chmod(0o755)
    with listening(folder / "socket", group):
        if not (child := os.fork()):
            try:
                os.setgroups(groups)
                os.setgid(1234)
                os.setuid(1234)
                connection._connect(folder / "socket")
                os._exit(0)
            except pumice.DeviceError as refused:
                os._exit(1 if "--group" in str(refused) else 2)
            finally:
                os._exit(2)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == (0 if admitted else 1)


def test_only_a_stale_socket_is_replaced(folder, capsys):
    path = folder / "socket"
    with socket.socket(socket.AF_UNIX) as dead:
        dead.bind(str(path))
    with listening(path, None):
        assert "in use" in refusal(capsys, "daemon", "--socket", path)
        assert path.exists()
    with socket.socket(socket.AF_UNIX) as of_another_kind:
        of_another_kind.bind(str(path))
        of_another_kind.listen()
        assert "in use" in refusal(capsys, "daemon", "--socket", path)
    path.unlink()
    path.write_text("notes")
    assert "no socket" in refusal(capsys, "daemon", "--socket", path)
    assert path.read_text() == "notes"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["daemon", "--group", "no such group"], "no group"),
        (["daemon", "--client-memory", "lots"], "such as 2G"),
        (["daemon", "--client-memory", "2"], "from 1M"),
        (["daemon", "--device", "daemon"], "its own client"),
        (["daemon", "--device", "gpu"], "no device"),
        (["status"], "start one with `pumice daemon`"),
        (["bench", "--device", "daemon"], "--device auto"),
        (["plan", 4, 32, 32, "--device", "daemon"], "--device auto"),
        (["selftest", "--device", "daemon"], "--device auto"),
    ],
)
def test_wrong_commands(folder, capsys, arguments, words):
    assert words in refusal(capsys, *arguments)
    assert not list(folder.iterdir())


def test_a_path_too_long_for_a_socket(folder, capsys):
    for command in ("daemon", "status"):
        assert "107 bytes" in refusal(capsys, command, "--socket", folder / ("x" * 120))


def test_a_client_finds_its_users_daemon_and_else_the_systems(daemon, folder):
    with pytest.raises(pumice.NoDeviceError, match=r"pumice\.sock or .*daemon\.sock"):
        pumice.open("daemon")
    address.SYSTEM.parent.mkdir()
    for path in (address.SYSTEM, address.own()):
        path.symlink_to(daemon.path)
        with pumice.open("daemon") as found:
            assert f"not a board, through the daemon at {path}" in found.describe()


def test_a_strangers_socket_at_a_default_path_is_told_nothing(folder, monkeypatch):
    stranger = address.Peer(1, os.geteuid() + 1, 0)
    monkeypatch.setattr(address.Peer, "of", lambda _: stranger)
    for path in (address.own(), address.SYSTEM):
        with listening(path, None) as planted:
            with pytest.raises(pumice.DeviceError, match=f"user {stranger.uid}"):
                pumice.open("daemon")
            with planted.accept()[0] as accepted:
                assert accepted.recv(1) == b""


def test_the_system_service_is_trusted_as_the_owner_of_its_folder(folder, monkeypatch):
    address.SYSTEM.parent.mkdir(0o755)
    if not os.geteuid():
        os.chown(address.SYSTEM.parent, 1234, -1)
    service = address.Peer(1, address.SYSTEM.parent.stat().st_uid, 0)
    monkeypatch.setattr(os, "geteuid", lambda: service.uid + 1)
    address.require_trust(address.SYSTEM, service)
    address.SYSTEM.parent.chmod(0o777)
    with pytest.raises(pumice.DeviceError, match="trust"):
        address.require_trust(address.SYSTEM, service)


def test_a_socket_that_never_answers(folder, monkeypatch):
    monkeypatch.setattr(connection, "_GREETING_SECONDS", 0.05)
    with listening(address.own(), None), pytest.raises(pumice.DeviceError, match="no answer"):
        pumice.open("daemon")


def test_another_protocol_is_refused_with_both_numbers(daemon, monkeypatch):
    both = f"{protocol.VERSION}, .* 99"
    with monkeypatch.context() as patch, pytest.raises(pumice.DeviceError, match=both):
        patch.setattr(protocol, "VERSION", 99)
        daemon.open()


def test_what_the_daemon_decides_is_refused_clearly(daemon, shared, tmp_path):
    for options, flag in (({"cores": 1}, "--cores"), ({"strict": True}, "--strict")):
        with pytest.raises(pumice.DeviceError, match=flag):
            daemon.open(**options)
    daemon.open(cores=3).close()
    with pytest.raises(pumice.DeviceError, match="own process"), shared.record(tmp_path / "x"):
        pass


def test_status(daemon, shared, capsys):
    _weights = shared.pack(B), shared.pack(B)
    assert main(["status", "--socket", str(daemon.path), "--json"]) == 0
    status = json.loads(capsys.readouterr().out)
    (client,) = status["clients"]
    assert (client["pid"], client["weights"]) == (os.getpid(), 2) and client["bytes"] > 2 * B.size
    assert status["device"]["emulated"] and status["pid"] == daemon.process.pid
    assert main(["status", "--socket", str(daemon.path)]) == 0
    text = capsys.readouterr().out
    assert all(part in text for part in ("not a board", "1 shared", f" {os.getpid()} "))


def busiest(daemon):
    return max(client["seconds"] for client in daemon.status()["clients"])


def repeat(call):
    while True:
        call()


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_a_daemon_that_ends_in_mid_call(ending):
    with Daemon() as daemon, daemon.open() as busy, daemon.open() as idle:
        call, array = workloads.long(busy, layers=60), idle.asarray(A)
        with ThreadPoolExecutor(1) as pool:
            start = busiest(daemon)
            future = pool.submit(call) if ending == signal.SIGTERM else pool.submit(repeat, call)
            wait_until(lambda: busiest(daemon) > start + 0.02)
            daemon.process.send_signal(ending)
            if ending == signal.SIGTERM:
                assert error(future.result(60), random((512, 1024))) < 0.5
                assert daemon.process.wait(60) == 0 and not daemon.path.exists()
            else:
                assert "has gone" in str(future.exception(60))
                daemon.process.wait()
        assert np.array_equal(array._array, A)
        for use in (lambda: idle.matmul(A, B), lambda: idle.pack(B), call, lambda: busy.stats):
            with pytest.raises(pumice.DeviceError, match="has gone"):
                use()


def test_a_second_signal_ends_the_calls_in_hand():
    with Daemon() as daemon, daemon.open() as busy, ThreadPoolExecutor(1) as pool:
        call, start = workloads.long(busy, layers=200), busiest(daemon)
        future = pool.submit(call)
        wait_until(lambda: busiest(daemon) > start + 0.1)
        daemon.process.terminate()
        with pytest.raises(pumice.DeviceError):
            wait_until(lambda: not daemon.status())
        daemon.process.terminate()
        assert "has gone" in str(future.exception())
        assert daemon.process.wait(60) == 0


def test_a_fault_in_a_late_stretch_starts_the_program_again():
    x = random((512, 1024))
    with pumice.open("emulator") as own:
        weight = own.pack(np.roll(np.eye(1024, dtype=np.float32), 1, 0), quant="w8a8")
        # Each sum takes the scratch that its stretch began with.
        expected = own.compile(lambda x: (((x @ weight) * 2 + 1) * 2) @ weight * 2 * 2, "auto")(x)
        submits, tiles = own.stats.submits, weight._tiles()
    setup = f"faults = npu._machine.faults; faults.spared_jobs = {submits - 1}; faults.timeouts = 1"
    with Daemon(setup=setup) as daemon, daemon.open() as shared, daemon.open() as other:
        weight = shared.pack(tiles)
        result = shared.compile(lambda x: (((x @ weight) * 2 + 1) * 2) @ weight * 2 * 2, "auto")(x)
        assert np.array_equal(result, expected)
        assert (shared.stats.retries, other.stats.retries) == (1, 0)


def test_a_wedged_device_ends_the_daemon_so_that_it_can_be_restarted():
    with Daemon(setup="npu._machine.faults.wedged = True") as daemon, daemon.open() as shared:
        with pytest.raises(pumice.DeviceError, match="stopped answering"):
            shared.matmul(A, B)
        assert daemon.process.wait(60) == 1 and "stopped answering" in daemon.log


def test_ctrl_c_in_mid_call_leaves_the_device_usable(daemon, shared):
    call, caller = workloads.long(shared, layers=40), threading.get_ident()

    def interrupt():
        start = busiest(daemon)
        wait_until(lambda: busiest(daemon) > start + 0.05)
        signal.pthread_kill(caller, signal.SIGUSR1)

    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    thread = threading.Thread(target=interrupt)
    try:
        with pytest.raises(KeyboardInterrupt):
            thread.start()
            repeat(call)
    finally:
        thread.join()
        signal.signal(signal.SIGUSR1, before)
    assert np.array_equal(shared.matmul(A, B), product(A, B))


def test_ctrl_c_at_every_point_of_a_clients_requests(shared):
    def case(visit):
        def profile(frame, event, _):
            caller = frame.f_back if event == "call" else frame
            path = Path(caller.f_code.co_filename)
            if event in ("call", "c_return") and path.parent.name == "remote":
                visit((path.name, caller.f_lineno))

        sys.setprofile(profile)
        try:
            weight = shared.pack(~B)
            shared.matmul(shared.asarray(~A), weight)
            shared.matmul(~A, kept)
        finally:
            sys.setprofile(None)

    places, kept = {}, shared.pack(B)
    shared.matmul(A, kept)
    case(places.setdefault)
    level = shared.stats.bytes_allocated
    assert len(places) > 60
    for chosen in places:

        def visit(place, chosen=chosen):
            if place == chosen:
                raise KeyboardInterrupt

        with contextlib.suppress(KeyboardInterrupt):
            case(visit)
        assert np.array_equal(shared.matmul(A, kept), product(A, B)), chosen
    gc.collect()
    assert shared.stats.bytes_allocated == level


FORKING = """
import os, sys, pumice
device = pumice.open()
if not os.fork():
    sys.stdin.read()
print(flush=True)
os._exit(0)
"""


def test_a_forked_child_does_not_keep_its_dead_parents_memory(daemon):
    with daemon.client(FORKING) as parent:
        assert parent.stdout.readline() and parent.wait(60) == 0
        wait_until(lambda: not daemon.status()["clients"], 20)
        parent.stdin.close()
        assert parent.stdout.readline()  # the child lived until now


def test_an_array_outlives_a_device_that_was_dropped_but_not_closed(daemon):
    alias = np.asarray(daemon.open().asarray(A))
    gc.collect()
    assert len(daemon.status()["clients"]) == 1 and np.array_equal(alias, A)
    del alias
    gc.collect()


def test_the_unit_serves_the_socket_that_clients_look_for():
    unit = configparser.ConfigParser()
    unit.read(UNIT)
    service = unit["Service"]
    flags = ["--socket", str(address.SYSTEM), "--group", service["Group"]]
    assert shlex.split(service["ExecStart"])[1:] == ["daemon", *flags]
    assert Path("/run", service["RuntimeDirectory"]) == address.SYSTEM.parent


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd isn't installed")
@pytest.mark.parametrize(("typo", "accepted"), [("", True), ("Restrat=always\n", False)])
@pytest.mark.parametrize("name", [UNIT.name, "pumice-serve.service"])
def test_systemd_accepts_the_units(name, tmp_path, typo, accepted):
    text = UNIT.with_name(name).read_text().replace("/opt/pumice/bin/pumice", sys.executable)
    (tmp_path / name).write_text(text.replace("[Service]\n", f"[Service]\n{typo}"))
    command = ["systemd-analyze", "verify", tmp_path / name]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (not result.returncode and name not in result.stderr) == accepted, result.stderr
