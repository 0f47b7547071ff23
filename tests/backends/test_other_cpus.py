"""Kernels that this CPU may lack, against the plainest that it has, which the other tests hold to torch."""

import json
import platform
import subprocess
from pathlib import Path

import pytest
import torch

from lfm2_diffusion.backends import int8
from lfm2_diffusion.backends.int8.kernels import usable_kernels
from lfm2_diffusion.backends.passes import Sampling
from lfm2_diffusion.backends.sampler import sample_tokens
from tests.passes import relative_error

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="cross-compiles from x86-64")

NATIVE, ROWS = Path(int8.__file__).with_name("native"), 29
ARM_COMPILERS = {"gcc": ["aarch64-linux-gnu-g++"], "clang": ["clang++", "--target=aarch64-linux-gnu"]}
ARM_CPUS = {
    "cortex-a72": ["neon_plain"],
    "neoverse-n1": ["neon", "neon_plain"],
    "max": ["neon_i8mm", "neon", "neon_plain"],
}


def build(folder, compiler, architecture):
    sources = [Path(__file__).with_name("native") / "drive.cpp", NATIVE / "program.cpp", NATIVE / "pool.cpp"]
    flags = ["-std=c++17", "-O3", "-ffp-contract=off", "-pthread", "-static", f"-I{NATIVE}"]
    subprocess.run(
        [*compiler, *flags, *sources, *NATIVE.glob(f"{architecture}/*.cpp"), "-o", folder / "drive"], check=True
    )
    return folder / "drive"


def results(*command):
    return [json.loads(line) for line in subprocess.run(command, check=True, capture_output=True).stdout.splitlines()]


@pytest.fixture(scope="module")
def by_clang(tmp_path_factory):
    return results(build(tmp_path_factory.mktemp("x86"), ["clang++"], "x86"))


@pytest.fixture(scope="module", params=ARM_COMPILERS)
def arm_program(request, tmp_path_factory):
    return build(tmp_path_factory.mktemp("arm"), ARM_COMPILERS[request.param], "arm")


def check(found, expected):
    assert found["products"] == expected["products"] and len(set(found["products"])) > 500
    assert found["together"] == found["alone"]
    logits, wanted = (torch.tensor(one["together"]).view(ROWS, -1) for one in (found, expected))
    # A float sum in another order can move an input across a rounding edge.
    assert relative_error(logits, wanted) < 0.03 and (logits - wanted).abs().median() < 1e-4

    cuts = [(row + 0.5) / ROWS for row in range(ROWS)]
    choices = sample_tokens(logits, Sampling(0.9, 0.8, cuts, 2, [7], top_k=20, min_p=0.1, entropy=True))
    pairs = [pair for one in choices for pair in (one[:2], *one.alternatives, (-1, one.entropy))]
    assert found["chosen"] == pytest.approx([number for pair in pairs for number in pair], abs=1e-4)


def test_clang_builds_the_x86_kernels(by_clang):
    assert [one["name"] for one in by_clang] == usable_kernels()[:-1]
    for one in by_clang:
        check(one, by_clang[-1])


@pytest.mark.parametrize("cpu", ARM_CPUS)
def test_each_arm_cpu_gets_its_kernels_and_the_same_numbers(arm_program, by_clang, cpu):
    found = results("qemu-aarch64", "-cpu", cpu, arm_program)
    assert [one["name"] for one in found] == ARM_CPUS[cpu]
    for one in found:
        check(one, by_clang[-1])


@pytest.mark.skipif("avx512_vnni" not in usable_kernels(), reason="this CPU has no VNNI in AVX-512's encoding")
def test_avx_vnni_in_its_other_encoding(by_clang, tmp_path):
    [found] = results(build(tmp_path, ["g++", '-DLFM2_VNNI_ENCODING="evex"'], "x86"))
    assert found["name"] == "avx_vnni"
    check(found, by_clang[-1])
