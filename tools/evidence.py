"""Writes docs/evidence.md from the compiler's tables: `python tools/evidence.py`."""

import runpy
from collections.abc import Iterator
from pathlib import Path

from pumice.compiler.families import CERTIFIED_FORMS, FAMILIES, FORMS, Form
from pumice.compiler.schedule import JOB_TASKS
from pumice.compiler.tasks.matmul import rows_that_fit

PAGE = Path(__file__).parents[1] / "docs" / "evidence.md"

_RECORDED = runpy.run_path(str(Path(__file__).with_name("source_programs.py")))
_DRIVERS = ("rknpu", "rocket")
_OPENING = """\
# Evidence for each kind of program

<!-- Written by `python tools/evidence.py` from families.py and tools/source_programs.py. -->

pumice has not run on a board. By default its compiler emits only the families of programs that
another public project reports from silicon under the same kernel driver. A family without such a
report is opt-in: it is used once [`pumice selftest`](board.md#the-self-test) has passed it on
your board. `Compiled.explain` names the families behind each node of your own function.

## Families

A family is one kind of task. Each source is a GitHub repository and a commit. The self-test tries
the families in this order, with those that are opt-in under your driver after the others. A family
marked † resembles a program that has hung a board, and is tried last of all.
"""
_PROGRAMS = """\
A test compares each task that pumice emits by default with one of the programs below, register by
register. It leaves out addresses, sizes and the op's own scales. In all else the two are equal,
except as the last column says. Under `rknpu`, rocket-userspace's programs were run by rknpu-submit.
"""
_FORMS = f"""\
A form gives the layouts of a task's input and output, and the largest tile that the planner uses.
The convolution buffer lowers the limit on rows as K grows. The compiler takes the first form of
a type that the board allows. A resident int4 weight may also take the last forms of a table,
as deep as its [slices are certified](hardware.md#four-bit-weights).
A job holds at most {JOB_TASKS} tasks.
"""


def _row(*cells: object) -> str:
    return "| " + " | ".join(map(str, cells)) + " |"


def _table(*headings: str) -> str:
    return _row(*headings) + "\n|" + "---|" * len(headings)


def _link(source: str) -> str:
    repository, _, commit = source.partition(" ")
    return f"[{source}](https://github.com/{repository}/tree/{commit or 'HEAD'})"


def _families() -> Iterator[str]:
    yield _table("Family", "What it is", *(f"Under `{driver}`" for driver in _DRIVERS))
    for family in FAMILIES.values():
        cells = [", ".join(map(_link, family.sources(name))) or "opt-in" for name in _DRIVERS]
        if family.name == "linked":
            cells[_DRIVERS.index("rocket")] = "never used"
        yield _row(f"`{family.name}`" + " †" * family.risky, family.summary, *cells)


def _programs() -> Iterator[str]:
    yield _table("Task", "Families", "Source", "Fields that pumice leaves at zero, and why")
    for name, program in _RECORDED["PROGRAMS"].items():
        differences = [
            ", ".join(f"`{field.name.rpartition('.')[2]}`" for field in fields) + f": {reason}"
            for fields, reason in program.differences
        ]
        families = ", ".join(f"`{family}`" for family in program.families.split())
        source = f"{program.source.partition(' ')[0]}, `{program.path}`"
        yield _row(name, families, source, " ".join(differences) or "none")
    yield "\nThese differences lie in sizes, or in the order of tasks and writes:\n"
    yield _table("Families", "Difference")
    yield from (_row(*item) for item in _RECORDED["OTHER_DIFFERENCES"].items())


def _form(form: Form, driver: str) -> str:
    rows = "any" if form.row_unit == 1 else f"{'1, or ' * form.lone_row}{form.row_unit}n"
    return _row(
        f"`{form.family}`" + " (opt-in)" * (not FAMILIES[form.family].sources(driver)),
        f"{form.precision.name.lower()}, {form.input_layout.value}",
        f"{form.output.name.lower()}, {form.output_layout.value}",
        f"{form.rows} x {form.depth} x {form.columns}",
        min(form.rows, rows_that_fit(form.precision, form.depth)),
        f"{rows}; {form.depth_unit}n; {form.precision.group}n",
    )


def page() -> str:
    lines = [_OPENING, *_families(), "", "## Register by register", "", _PROGRAMS, *_programs()]
    lines += ["", "## Forms of matmul task", "", _FORMS]
    for driver in _DRIVERS:
        limits = ("Most rows x K x columns", "Rows at the most K", "Rows; K; columns are")
        lines += [f"### `{driver}`", "", _table("Family", "Input", "Output", *limits)]
        lines += [*(_form(form, driver) for form in FORMS[driver] + CERTIFIED_FORMS[driver]), ""]
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
