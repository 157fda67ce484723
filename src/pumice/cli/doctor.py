"""`pumice doctor`: whether this machine's NPU is usable and at full speed."""

import typer

from pumice.cli.common import DeviceOption, JsonOption, print_json


def command(device: DeviceOption = None, as_json: JsonOption = False) -> None:
    """Check the NPU's driver, permissions and clocks.

    Changes nothing and needs no root. Exits with 1 if the NPU can't be used.
    """
    from pumice.board.doctor import examine
    from pumice.driver.discovery import DRIVERS
    from pumice.driver.linux import LinuxSystem
    from pumice.runtime.opening import chosen_name, emulated_driver, emulated_machine

    name = chosen_name(device)
    if driver := emulated_driver(name):
        findings = examine(emulated_machine(driver))
    else:
        findings = examine(LinuxSystem(), name if name in DRIVERS else None)

    if as_json:
        print_json({"device": name, "findings": [finding._asdict() for finding in findings]})
    else:
        for topic, status, text, cure in findings:
            print(f"{status:<8} {topic:<12} {text}")
            if cure:
                print(f"{'':<21} -> {cure}")
    if any(finding.status == "error" for finding in findings):
        raise typer.Exit(1)
