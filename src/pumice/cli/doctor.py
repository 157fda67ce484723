"""`pumice doctor`: whether this machine's NPU is usable and at full speed."""

import os

import typer

from pumice.cli.common import DeviceOption, JsonOption, print_json

_EMULATORS = {"emulator": "rknpu", "emulator:rocket": "rocket"}


def command(device: DeviceOption = None, as_json: JsonOption = False) -> None:
    """Check the NPU's driver, permissions and clocks.

    Changes nothing and needs no root. Exits with 1 if the NPU can't be used.
    """
    from pumice.board.doctor import examine
    from pumice.driver.discovery import DRIVERS
    from pumice.driver.linux import LinuxSystem

    name = device or os.environ.get("PUMICE_DEVICE") or "auto"
    if driver := _EMULATORS.get(name.removesuffix("+selftest")):
        from pumice.emulator.machine import Machine

        findings = examine(Machine(driver))
    elif name in (*DRIVERS, "auto", "cpu", "daemon"):
        findings = examine(LinuxSystem(), name if name in DRIVERS else None)
    else:
        choices = ", ".join(("auto", *DRIVERS, *_EMULATORS, "cpu", "daemon"))
        raise ValueError(f"no device is called {name!r}: choose from {choices}")

    if as_json:
        print_json({"device": name, "findings": [finding._asdict() for finding in findings]})
    else:
        for topic, status, text, cure in findings:
            print(f"{status:<8} {topic:<12} {text}")
            if cure:
                print(f"{'':<21} -> {cure}")
    if any(finding.status == "error" for finding in findings):
        raise typer.Exit(1)
