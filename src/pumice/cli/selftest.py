"""`pumice selftest`: which of pumice's programs this board runs right."""

import json
import platform
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from pumice.cli.common import DeviceOption, JsonOption, note, print_json, write_file

if TYPE_CHECKING:
    from pumice.driver.port import System
    from pumice.runtime.selftest.record import Record, Step
    from pumice.runtime.selftest.run import Session

_EFFECTS = {
    "passed": "used",
    "failed": "replaced by another family or the CPU",
    "hung": "replaced by another family or the CPU, and skipped unless --family names it",
}


def command(
    only: Annotated[
        list[str] | None,
        typer.Option("--family", metavar="NAME", help="Test only this, even if it has hung."),
    ] = None,
    broken: Annotated[
        list[str] | None,
        typer.Option("--break", metavar="NAME", help="Make this family wrong, on the emulator."),
    ] = None,
    report: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="The report. Default: beside the stored result."),
    ] = None,
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Check each family of programs on each core.

    The result is stored, and the compiler follows it. Exits with 1 if a family fails.
    """
    from pumice.runtime.selftest.record import locked

    system, session = _find(device, broken or [])
    report = report or session.identity.path.with_suffix(".report.json")
    _require_storage(session.identity.path.parent)
    with locked(session.identity):
        if report.resolve() == session.identity.path.resolve():
            raise ValueError(f"{report} is the stored result: give --report another name")
        record = _stored(session)
        record.broken = broken or []
        for family, step in record.hung().items():
            if family not in (only or ()):
                note(f"Skipping {family}, which hung on {_cores(step)}: {step.detail}")
        report.open("a").close()  # a path that can't be written is refused before any job runs
        try:
            session.run(record, only or [], _progress)
        finally:
            facts = _report(system, session, record)
            write_file(report, json.dumps(facts, indent=1) + "\n")

    if as_json:
        print_json(facts | {"report": str(report)})
    else:
        _print(session, facts["families"], report)
    if {"failed", "hung"} & set(facts["families"].values()):
        raise typer.Exit(1)


def _find(device: str | None, broken: list[str]) -> tuple["System", "Session"]:
    from pumice.driver.linux import LinuxSystem
    from pumice.runtime import opening

    name = opening.resolve(device)
    if name in ("cpu", "daemon"):
        raise ValueError("the self-test is for the NPU: use --device auto or --device emulator")
    if driver := opening.emulated_driver(name):
        from pumice.runtime.selftest.sabotage import break_families

        machine = opening.emulated_machine(driver)
        break_families(machine, broken)
        return machine, opening.session_on(machine, driver, None, emulated=True)
    if broken:
        raise ValueError("--break is for the emulator: drop it, or add --device emulator")
    system = LinuxSystem()
    wanted = None if name == "auto" else name
    return system, opening.session_on(system, wanted, None, emulated=False)


def _require_storage(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise ValueError(
            f"the self-test notes each step in {folder}, which can't be written "
            f"({error.strerror}): set XDG_STATE_HOME to a folder that can, and that lasts"
        ) from None


def _stored(session: "Session") -> "Record":
    from pumice.runtime.selftest.record import DamagedRecordError, load, set_aside

    try:
        return load(session.identity)
    except DamagedRecordError:
        note(f"The stored result is damaged. It is kept as {set_aside(session.identity)}")
        return load(session.identity)


def _cores(step: "Step") -> str:
    return f"core{'s' * (len(step.cores) > 1)} {', '.join(map(str, step.cores))}"


def _progress(step: "Step") -> None:
    note(f"{step.family} on {_cores(step)}: {step.status} ({step.detail})")


def _report(system: "System", session: "Session", record: "Record") -> dict[str, Any]:
    from pumice.board.doctor import examine
    from pumice.runtime.selftest.run import in_order

    target = record.target(session.driver, session.cores)
    verdicts = dict.fromkeys(in_order(session.driver), "untested")
    for status, names in (("passed", target.passed), ("failed", target.failed)):
        verdicts |= dict.fromkeys(names, status)
    verdicts |= dict.fromkeys(record.hung(), "hung")
    return record.as_json() | {
        "families": verdicts,
        "mhz": session.mhz,
        "host": f"{platform.platform()}, Python {platform.python_version()}",
        "doctor": [finding._asdict() for finding in examine(system)],
    }


def _print(session: "Session", verdicts: dict[str, str], report: Path) -> None:
    identity = session.identity
    print(f"{identity.board} under {identity.driver}" + ", not a board" * identity.emulated)
    width = max(map(len, verdicts))
    for family, status in verdicts.items():
        print(f"{family:<{width}}  {status:<8}  {_EFFECTS.get(status, '')}".rstrip())
    passed = sum(status == "passed" for status in verdicts.values())
    print(f"{passed} of {len(verdicts)} families pass. Report to attach to a bug: {report}")
    if identity.emulated:
        name = "emulator" if session.driver == "rknpu" else "emulator:rocket"
        print(f"Only the device {name}+selftest follows this result.")
