"""How much CPU this process may use. More threads than a quota allows are throttled, and one stalls them all."""

import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

ROOT = Path("/")


def cpu_budget(root: Path = ROOT) -> float:
    """In CPUs: the least of the cgroup quotas, the affinity mask and `OMP_NUM_THREADS` (Ray's way to give a share)."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    outer_threads = os.environ.get("OMP_NUM_THREADS", "").split(",")[0]
    limits = [allowed, _number(outer_threads), *map(_quota, _groups(root))]
    return min(limit for limit in limits if limit)


def thread_count(budget: float) -> int:
    return max(1, math.floor(budget))


def throttling(root: Path = ROOT) -> tuple[int, float]:
    """How often, and for how many seconds, the tightest quota has held this process's group back."""
    limited = [(quota, group) for group in _groups(root) if (quota := _quota(group))]
    words = _read(min(limited)[1] / "cpu.stat").split() if limited else []
    stat = {name: _number(value) or 0 for name, value in zip(words[::2], words[1::2], strict=False)}
    return int(stat.get("nr_throttled", 0)), stat.get("throttled_usec", 0) / 1e6 + stat.get("throttled_time", 0) / 1e9


def _groups(root: Path) -> Iterator[Path]:
    """The folders of this process's CPU group and of its ancestors, as far as they are in view."""
    entries = [line.split(":", 2) for line in _read(root / "proc/self/cgroup").splitlines()]
    paths = {controller: entry[2] for entry in entries if len(entry) == 3 for controller in entry[1].split(",")}
    version_one = "cpu" in paths  # it wins on a host with both
    group = PurePosixPath(paths.get("cpu" if version_one else "", "/"))
    for shown, mount in _mounts(root, version_one):
        inner = group.relative_to(shown) if group.is_relative_to(shown) and ".." not in group.parts else PurePosixPath()
        for folder in (inner, *inner.parents):
            yield root / mount.lstrip("/") / folder


def _mounts(root: Path, version_one: bool) -> list[tuple[str, str]]:
    """For each mount of the CPU controller: the group that it shows, and where."""
    mounts = []
    for line in _read(root / "proc/self/mountinfo").splitlines():
        mount, _, source = (part.split() for part in line.partition(" - "))
        if len(mount) < 5 or len(source) < 3:
            continue
        if (source[0] == "cgroup" and "cpu" in source[2].split(",")) if version_one else source[0] == "cgroup2":
            mounts.append((mount[3], mount[4]))
    usual = ("/sys/fs/cgroup/cpu", "/sys/fs/cgroup/cpu,cpuacct") if version_one else ("/sys/fs/cgroup",)
    return mounts or [("/", folder) for folder in usual]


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
