"""Predicts how near the NEON inner loops come to a Cortex-A76's limit, without one.

It cross-compiles the kernels as the build does, cuts each loop out of the assembly and gives it to
llvm-mca, which assumes that every load hits the first-level cache.

LLVM has no model of this core: -mcpu=cortex-a76 selects that of the older Cortex-A57. The Neoverse
N1 is the A76's server version and has a model from LLVM 17 on, so both are shown.
"""

import argparse
import re
import shutil
import subprocess
from collections import Counter
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

SOURCES = Path(__file__).parents[1] / "csrc"
COMPILER = "aarch64-linux-gnu-gcc"
FLAGS = (
    "-O3 -fPIC -march=armv8.2-a+dotprod+fp16 -mtune=cortex-a76 -ffp-contract=off -fno-math-errno"
)
CPUS = ("cortex-a76", "neoverse-n1")
ITERATIONS = 200


class Loop(NamedTuple):
    """The innermost loop of `function` that has `count` instructions that match `work`."""

    title: str
    file: str
    function: str
    work: str
    count: int


LOOPS = (
    Loop("gemm int8, tile", "dots", "multiply_PM_INT8", "sdot", 64),
    Loop("gemm int4, tile", "dots", "multiply_PM_INT4", "sdot", 128),
    Loop("gemm fp16, tile", "gemm", "multiply_PM_FLOAT16", "fmla", 64),
    Loop("attention, tile", "attention", "attend_chunk", r"fmla.*\[", 64),
    Loop("gemm int8, 1 row", "dots", "stream_PM_INT8", "sdot", 8),
    Loop("gemm int8, 4 rows", "dots", "stream_PM_INT8", "sdot", 32),
    Loop("gemm int4, 1 row", "dots", "stream_PM_INT4", "sdot|shl|and\tv", 16),
    Loop("gemm int4, 4 rows", "dots", "stream_PM_INT4", "sdot|shl|and\tv", 40),
    Loop("gemm fp16, 1 row", "gemm", "stream_PM_FLOAT16", "fmla", 32),
    Loop("attention, 3 rows", "attention", "attend_chunk", "fmla", 96),
    Loop("panel of int8", "dots", "multiply_PM_INT8", "zip", 64),
    Loop("panel of fp16", "gemm", "multiply_PM_FLOAT16", "zip", 256),
    Loop("rotation", "encode", "pm_rotate_neon", "fmla|fadd|fsub|fmul|rev64|ext", 144),
)

# The loops of the passes between products, each with the values that one turn takes.
PARTS = {
    "read": (Loop("read atoms", "moves", "pm_read_atoms_neon", "ldp|stp", 8), 16),
    "write": (Loop("write atoms", "moves", "pm_write_atoms_neon", "ldp|stp", 8), 16),
    "join": (Loop("join two slices' halves", "gather", "gather_span", "saddw\t", 4), 8),
    "finish": (Loop("scale sums", "gather", "gather_span", "scvtf|fmul|fadd", 5), 4),
    "gate": (Loop("SwiGLU", "rowwise", "pm_gate_row_neon", "fmla", 10), 4),
    "squares": (Loop("sum of squares", "rowwise", "sum_of_squares", "fmla", 4), 16),
    "norm": (Loop("normalise", "rowwise", "pm_normalise_row_neon", "ldr\tq|fmul\tv.*4s", 4), 4),
    "turn": (Loop("RoPE", "rowwise", "pm_turn_row_neon", "fmul", 4), 8),
    "balance": (Loop("scale inputs", "stage", "stage_rows", "fmul", 1), 4),
    "rotate": (LOOPS[-1], 64),
    "largest": (Loop("largest magnitude", "encode", "pm_magnitude_neon", "bic|cmge", 4), 16),
    "int8": (Loop("round to int8", "encode", "pm_encode_neon", "fcvtns", 4), 16),
    "fp16": (Loop("round to fp16", "encode", "pm_encode_neon", "fcvtn\t", 4), 16),
    "halve": (Loop("split into halves", "stage", "stage_rows", "ld2", 1), 32),
    "peak": (Loop("scale scores", "walk", "softmax_rows", "fmul|fmax", 3), 4),
    "exp": (Loop("exponentials", "walk", "softmax_rows", "fmla", 10), 4),
    "merge": (Loop("add a page's product", "walk", "merge_page", "fmul", 3), 4),
}
TO_INT8 = {"balance": 1, "rotate": 1, "largest": 1, "int8": 1, "write": 1 / 4}
TO_FP16 = {"largest": 1, "fp16": 1, "write": 1 / 2}
NORMED = {"finish": 1, "squares": 1, "norm": 1}
# For each value that a pass gives: the bytes that it reads, and how often each loop sees it.
PASSES = {
    "w8a8 residual and norm": (8, {"read": 1} | NORMED | TO_INT8),
    "w8a8 SwiGLU": (8, {"read": 2, "finish": 2, "gate": 1} | TO_INT8),
    "w8a8 norm and RoPE": (4, {"read": 1, "turn": 1} | NORMED | TO_FP16),
    "w4a8 residual and norm": (12, {"join": 1, "halve": 1} | NORMED | TO_INT8),
    "w4a8 SwiGLU": (16, {"join": 2, "finish": 2, "gate": 1, "halve": 1} | TO_INT8),
    "w4a8 norm and RoPE": (8, {"join": 1, "turn": 1} | NORMED | TO_FP16),
    "softmax": (4, {"read": 1, "peak": 1, "exp": 1} | TO_FP16),
    "merging pages": (4, {"read": 1, "merge": 1}),
}
BIG_CORES, MHZ = 4, 2400


@cache
def assembly(file: str) -> str:
    defines = ["-D_GNU_SOURCE", "-DPM_NEON", "-DPM_ISA=neon", f"-I{SOURCES}"]
    source = SOURCES / "kernels" / f"{file}.c"
    command = [COMPILER, *FLAGS.split(), *defines, "-S", "-o", "-", str(source)]
    return subprocess.check_output(command, text=True)


def straight_loops(file: str, function: str) -> Iterator[list[str]]:
    """The instructions of each innermost loop in a function, if it takes no branch but its last."""
    pattern = rf"^{function}(\.[\w.]+)?:$.*?\.cfi_endproc"
    for match in re.finditer(pattern, assembly(file), re.MULTILINE | re.DOTALL):
        body: list[str] = []
        starts: dict[str, int] = {}
        for line in map(str.strip, match[0].splitlines()):
            if line.endswith(":"):
                starts[line[:-1]] = len(body)
            elif line and not line.startswith((".", "//", "#")):
                body.append(line)
                if re.match(r"(b|bl|b\.?[a-z]{2}|[ct]bn?z|ret)\b", line) and line[:3] != "bic":
                    if (target := line.split()[-1]) in starts:
                        yield body[starts[target] :]
                    if target in starts or line.split()[0] in ("b", "bl", "ret"):
                        starts = {}


def instructions(loop: Loop) -> list[str]:
    for body in straight_loops(loop.file, loop.function):
        if sum(bool(re.match(loop.work, line)) for line in body) == loop.count:
            return body
    raise SystemExit(f"this compiler shapes the loop of {loop.title!r} differently: update LOOPS")


def least_cycles(loop: Loop, body: list[str]) -> float:
    """Two loads and two vector operations issue in a cycle; FCVTL takes one pipe for two cycles."""
    names = Counter(line.split()[0] for line in body)
    loads, converting = names["ldr"] + 2 * names["ldp"], 2 * names["fcvtl"]
    return max((loop.count + converting) / 2, converting, loads / 2)


def cycles(body: list[str], mca: str, cpu: str) -> float:
    options = ["-mtriple=aarch64", f"-mcpu={cpu}", f"-iterations={ITERATIONS}", "-dispatch=4"]
    report = subprocess.check_output([mca, *options], input="\n".join(body), text=True)
    return int(report.split("Total Cycles:")[1].split()[0]) / ITERATIONS


def print_passes(mca: str) -> None:
    each = {}
    for name, (loop, values) in PARTS.items():
        each[name] = cycles(instructions(loop), mca, CPUS[-1]) / values
    print(f"\npredicted for {CPUS[-1]}, and for {BIG_CORES} such cores at {MHZ} MHz")
    print(f"{'':24}{'cycles a value':>16}{'GB/s read':>12}")
    for title, (read, loops) in PASSES.items():
        total = sum(each[name] * times for name, times in loops.items())
        print(f"{title:24}{total:16.1f}{read / total * BIG_CORES * MHZ / 1000:12.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--mca", default="llvm-mca", help="the llvm-mca to run, such as llvm-mca-19"
    )
    mca = parser.parse_args().mca
    for tool in COMPILER, mca:
        if not shutil.which(tool):
            raise SystemExit(f"{tool} is missing: install gcc-aarch64-linux-gnu and llvm")
    print("predicted cycles for each turn of the loop, and the limit as a share of them")
    print(f"{'':24}{'instructions':>12}{'limit':>7}" + "".join(f"{cpu:>16}" for cpu in CPUS))
    for loop in LOOPS:
        body = instructions(loop)
        limit = least_cycles(loop, body)
        found = (cycles(body, mca, cpu) for cpu in CPUS)
        cells = "".join(f"{each:10.1f} {limit / each:5.0%}" for each in found)
        print(f"{loop.title:24}{len(body):12}{limit:7.0f}{cells}")
    print_passes(mca)


if __name__ == "__main__":
    main()
