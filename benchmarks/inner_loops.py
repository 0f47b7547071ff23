"""Models the inner loop of the kernels for CPUs that we cannot time, with `llvm-mca`.

    apt install g++-aarch64-linux-gnu llvm-19
    python -m benchmarks.inner_loops llvm-mca-19

The rate is against a loop of the same dot products alone. The model knows nothing of memory.
"""

import argparse
import re
import subprocess
from pathlib import Path

NATIVE = Path(__file__).parent.parent / "lfm2_diffusion/backends/int8/native"
DOT = re.compile(r"\b(u?sdot|vpdpbusd)\b")
CASES = {
    "arm/neon": ("aarch64", ["apple-m1", "neoverse-n1", "neoverse-v2"]),
    "arm/neon_i8mm": ("aarch64", ["apple-m2", "neoverse-n2", "neoverse-v2"]),
    "x86/avx_vnni": ("x86_64", ["alderlake"]),
}


def widest_loop(source: str, machine: str) -> list[str]:
    """Of the loops with no branch inside, the one with the most dot products."""
    command = [
        f"{machine}-linux-gnu-g++",
        "-std=c++17",
        "-O3",
        "-ffp-contract=off",
        "-S",
        "-o-",
        NATIVE / f"{source}.cpp",
    ]
    assembly = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    loops = re.findall(r"^(\.L\d+):\n((?:(?!\.L\d+:).*\n)*?\t\w+\t\1\n)", assembly, re.MULTILINE)
    body = max((body for _, body in loops), key=lambda body: len(DOT.findall(body)))
    return [line for line in map(str.strip, body.splitlines()) if line and line[0] not in "./#"]


def cycles(program: str, machine: str, cpu: str, lines: list[str]) -> int:
    command = [program, f"-mtriple={machine}", f"-mcpu={cpu}", "-iterations=200"]
    report = subprocess.run(command, input="\n".join(lines), check=True, capture_output=True, text=True).stdout
    return int(re.findall(r"Total Cycles: +(\d+)", report)[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("llvm_mca")
    program = parser.parse_args().llvm_mca
    print("| Kernel | Core | Instructions | Dot products | Share of their rate |\n|---|---|--:|--:|--:|")
    for source, (machine, cpus) in CASES.items():
        loop = widest_loop(source, machine)
        dots = list(filter(DOT.search, loop))
        for cpu in cpus:
            share = cycles(program, machine, cpu, dots) / cycles(program, machine, cpu, loop)
            print(f"| `{Path(source).name}` | {cpu} | {len(loop)} | {len(dots)} | {share:.0%} |")


if __name__ == "__main__":
    main()
