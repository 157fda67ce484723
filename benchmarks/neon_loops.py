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


@cache
def assembly(file: str) -> str:
    defines = ["-D_GNU_SOURCE", "-DPM_NEON", "-DPM_ISA=neon", f"-I{SOURCES}"]
    source = SOURCES / "kernels" / f"{file}.c"
    command = [COMPILER, *FLAGS.split(), *defines, "-S", "-o", "-", str(source)]
    return subprocess.check_output(command, text=True)


def straight_loops(file: str, function: str) -> Iterator[list[str]]:
    """The instructions of each loop in a function that has no branch but its last."""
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


if __name__ == "__main__":
    main()
