import os

import pytest

from lfm2_diffusion.backends.cpu_budget import cpu_budget, thread_count, throttling

V2, V1 = "sys/fs/cgroup", "sys/fs/cgroup/cpu,cpuacct"
OWN, MOUNTS = "proc/self/cgroup", "proc/self/mountinfo"


def v1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": f"{quota}\n", f"{folder}/cpu.cfs_period_us": "100000\n"}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def make(files, cpus=64, omp=""):
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(cpus), raising=False)
        monkeypatch.setenv("OMP_NUM_THREADS", omp)
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return tmp_path

    return make


@pytest.mark.parametrize(
    ("files", "budget", "threads"),
    [
        ({}, 64, 64),
        ({OWN: "0::/\n", f"{V2}/cpu.max": "max 100000\n"}, 64, 64),
        ({OWN: "0::/\n", f"{V2}/cpu.max": "250000 100000\n"}, 2.5, 2),
        ({OWN: "0::/\n", f"{V2}/cpu.max": "50000 100000\n"}, 0.5, 1),
        ({OWN: "0::/a/b\n", f"{V2}/a/cpu.max": "200000 100000", f"{V2}/a/b/cpu.max": "max 100000"}, 2, 2),
        ({OWN: "0::/a/b\n", f"{V2}/a/cpu.max": "200000 100000", f"{V2}/a/b/cpu.max": "400000 100000"}, 2, 2),
        ({OWN: "0::/../outside\n", f"{V2}/cpu.max": "300000 100000"}, 3, 3),
        ({OWN: "0::/\n", f"{V2}/cpu.max": "junk 0"}, 64, 64),
        ({OWN: "4:cpu,cpuacct:/\n"} | v1(V1, -1), 64, 64),
        (
            {OWN: "5:cpuset:/x\n4:cpu,cpuacct:/a\n0::/\n", f"{V2}/cpu.max": "900000 100000"} | v1(f"{V1}/a", 150000),
            1.5,
            1,
        ),
        (
            {OWN: "4:cpu:/docker/id/job\n", MOUNTS: "30 25 0:27 /docker/id /groups ro - cgroup cgroup rw,cpu\n"}
            | v1("groups/job", 400000),
            4,
            4,
        ),
    ],
)
def test_quotas(machine, files, budget, threads):
    found = cpu_budget(machine(files))
    assert (found, thread_count(found)) == (budget, threads)


@pytest.mark.parametrize(
    ("cpus", "omp", "budget"), [(3, "", 3), (64, "2", 2), (64, "4,2", 4), (64, "99", 8), (64, "x", 8)]
)
def test_affinity_and_openmp_lower_the_budget(machine, cpus, omp, budget):
    assert cpu_budget(machine({f"{V2}/cpu.max": "800000 100000"}, cpus, omp)) == budget


def test_throttling_is_read_where_the_quota_is(machine):
    files = {
        OWN: "0::/a/b",
        f"{V2}/a/cpu.max": "1000 100000",
        f"{V2}/a/cpu.stat": "nr_throttled 7\nthrottled_usec 2500000",
    }
    assert throttling(machine(files)) == (7, 2.5)
