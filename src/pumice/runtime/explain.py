"""Describes a compiled program in words."""

from pumice.compiler.compile import Executable
from pumice.compiler.families import FAMILIES
from pumice.compiler.target import Target
from pumice.host.program import Program


def _amounts(program: Program) -> str:
    counts = program.counts()
    return f"{counts.tasks} task(s) in {counts.submits} submit(s)"


def explain(executable: Executable, target: Target) -> str:
    lines = []
    for number, note in enumerate(executable.notes, 1):
        where = "NPU" if note.placement.on_npu else "CPU"
        lines += [f"{number}. {note.title}", f"   {where}: {note.placement.reason}"]
        if note.placement.on_npu:
            lines.append("   " + "; ".join([_amounts(Program(note.steps)), *note.remarks]))
        for name in note.families:
            sources = FAMILIES[name].sources(target.driver) or ["this board's self-test"]
            lines.append(f"   evidence for {name}: {', '.join(sources)}")
    on_npu = sum(note.nodes for note in executable.notes if note.placement.on_npu)
    total = f"{on_npu} of {sum(note.nodes for note in executable.notes)} node(s) on the NPU"
    return "\n".join([*lines, f"{total}: {_amounts(executable.program)}, counted"])
