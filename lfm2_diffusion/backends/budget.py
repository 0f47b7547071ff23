"""How much CPU and memory this process may use."""

import ctypes
import gc
import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

ROOT = Path("/")
USUAL_MEMORY = 8 << 30  # where the system does not say


def cpu_budget(root: Path = ROOT) -> float:
    """In CPUs: the least of the cgroup quotas, the affinity mask and `OMP_NUM_THREADS` (Ray's way to give a share)."""
    allowed_cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    outer_threads = os.environ.get("OMP_NUM_THREADS", "").split(",")[0]
    limits = [allowed_cpus, _performance_cores(), _number(outer_threads), *map(_quota, _groups(root, "cpu"))]
    return min(limit for limit in limits if limit)


def memory_budget(root: Path = ROOT) -> int:
    """In bytes: the least of the cgroup limits and the machine's memory."""
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else USUAL_MEMORY
    files = ("memory.max", "memory.high", "memory.limit_in_bytes")
    limits = (_number(_read(group / name)) for group in _groups(root, "memory") for name in files)
    return int(min([installed, *filter(None, limits)]))


def release_memory() -> None:
    """glibc keeps freed memory for reuse unless asked."""
    gc.collect()
    with suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)


def thread_count(budget: float) -> int:
    """More threads than a quota allows are throttled, and one stalls them all."""
    return max(1, math.floor(budget))


def throttling(root: Path = ROOT) -> tuple[int, float]:
    """How often, and for how many seconds, the tightest quota has held this process's group back."""
    limited = [(quota, group) for group in _groups(root, "cpu") if (quota := _quota(group))]
    words = _read(min(limited)[1] / "cpu.stat").split() if limited else []
    stat = {name: _number(value) or 0 for name, value in zip(words[::2], words[1::2], strict=False)}
    return int(stat.get("nr_throttled", 0)), stat.get("throttled_usec", 0) / 1e6 + stat.get("throttled_time", 0) / 1e9


def _performance_cores() -> int | None:
    """On a Mac. Threads get equal shares of a pass, so one on an efficiency core would hold up the others."""
    count, size = ctypes.c_int(), ctypes.c_size_t(ctypes.sizeof(ctypes.c_int))
    with suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).sysctlbyname(
            b"hw.perflevel0.logicalcpu", ctypes.pointer(count), ctypes.pointer(size), None, 0
        )
    return count.value or None


def _groups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of this process's group and of its ancestors, as far as they are in view."""
    entries = [line.split(":", 2) for line in _read(root / "proc/self/cgroup").splitlines()]
    paths = {name: entry[2] for entry in entries if len(entry) == 3 for name in entry[1].split(",")}
    version_one = controller in paths  # it wins on a host with both
    group = PurePosixPath(paths.get(controller if version_one else "", "/"))
    for shown, mount in _mounts(root, controller, version_one):
        inner = group.relative_to(shown) if group.is_relative_to(shown) and ".." not in group.parts else PurePosixPath()
        for folder in (inner, *inner.parents):
            yield root / mount.lstrip("/") / folder


def _mounts(root: Path, controller: str, version_one: bool) -> list[tuple[str, str]]:
    """For each mount of the controller: the group that it shows, and where."""
    mounts = []
    for line in _read(root / "proc/self/mountinfo").splitlines():
        mount, _, source = (part.split() for part in line.partition(" - "))
        if len(mount) < 5 or len(source) < 3:
            continue
        if (source[0] == "cgroup" and controller in source[2].split(",")) if version_one else source[0] == "cgroup2":
            mounts.append((mount[3], mount[4]))
    usual = (controller, f"{controller},cpuacct") if version_one else ("",)
    return mounts or [("/", f"/sys/fs/cgroup/{folder}") for folder in usual]


def _quota(group: Path) -> float | None:
    words = _read(group / "cpu.max").split() or [_read(group / f"cpu.cfs_{name}_us") for name in ("quota", "period")]
    quota, period = map(_number, [*words, ""][:2])
    return quota / period if quota and period else None


def _number(text: str) -> float | None:
    """None for `max`, `-1` and anything else that is no limit."""
    return int(text) or None if text.strip().isdecimal() else None


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
