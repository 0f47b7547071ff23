import os

import pytest

from lfm2_diffusion.backends.budget import cpu_budget, memory_budget, thread_count, throttling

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


@pytest.mark.parametrize(
    ("files", "megabytes"),
    [
        ({OWN: "0::/\n", f"{V2}/memory.max": "max\n"}, None),
        ({OWN: "0::/a/b\n", f"{V2}/a/memory.max": f"{512 << 20}\n", f"{V2}/a/b/memory.max": "max\n"}, 512),
        ({OWN: "0::/\n", f"{V2}/memory.max": f"{512 << 20}\n", f"{V2}/memory.high": f"{400 << 20}\n"}, 400),
        ({OWN: "4:cpu:/b\n3:memory:/a\n", f"{V2}/memory/a/memory.limit_in_bytes": f"{300 << 20}\n"}, 300),
        ({OWN: "3:memory:/\n", f"{V2}/memory/memory.limit_in_bytes": "9223372036854771712\n"}, None),
    ],
)
def test_memory_is_the_tightest_limit_or_else_the_machines(machine, files, megabytes):
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    assert memory_budget(machine(files)) == (megabytes << 20 if megabytes else installed)
