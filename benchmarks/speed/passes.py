"""One pass of the network, by each contender."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial

from torch import Tensor

from benchmarks.peers.runtimes import Logits, peers
from benchmarks.speed.floor import Arithmetic, Floor
from benchmarks.subject import Subject
from lfm2_diffusion.backends.backend import Backend
from lfm2_diffusion.engine.timing import Figures, medians, random_pass
from lfm2_diffusion.models.model import Checkpoint
from lfm2_diffusion.quantization.float_sweep import float_logits
from tests.passes import logits_of

OURS, BASELINE, PRODUCTS, READ = "lfm2-diffusion", "baseline", "bare dot products", "bare weight read"
CHECKED_ROWS = 20  # more than the outputs, and not a size that a peer was exported or calibrated with
MOST_ERROR = 0.8  # random weights magnify rounding, but another network's logits are off by about 1.4


def measure(subject: Subject, sizes: Sequence[int], against: Collection[str]) -> Figures:
    """`ms` is by contender, with one median for each size."""
    checkpoint, engine, floor = subject.checkpoint, subject.engine, subject.floor

    def on(backend: Backend) -> Logits:
        return partial(logits_of, backend, backend.new_cache(max(*sizes, CHECKED_ROWS)))

    contenders = {OURS: on(engine.backend)}
    if "baseline" in against:
        contenders[BASELINE] = on(subject.baseline)
    if "peers" in against:
        contenders |= peers(checkpoint, engine.threads, subject.work)
    errors = errors_against_float(checkpoint, contenders)

    ms: dict[str, list[float]] = {}
    for rows in sizes:
        pass_ = random_pass(rows, checkpoint.config.vocab_size)
        calls: dict[str, Callable[[], object]] = {name: partial(logits, pass_) for name, logits in contenders.items()}
        calls |= {PRODUCTS: partial(floor.multiply, Arithmetic(checkpoint.network, pass_).int8), READ: floor.read}
        for call in calls.values():
            call()
        for name, seconds in medians(calls, subject.rounds).items():
            ms.setdefault(name, []).append(1000 * seconds)
    return {"subject": str(subject), "rows": list(sizes), "ms": ms, "errors": errors}


def errors_against_float(checkpoint: Checkpoint, contenders: Mapping[str, Logits]) -> dict[str, float]:
    """The relative L2 error of each contender's logits. Raises if one computes something else."""
    pass_ = random_pass(CHECKED_ROWS, checkpoint.config.vocab_size)
    [expected] = float_logits(checkpoint, [[pass_]])
    allowed = expected.isfinite()

    def error(logits: Tensor) -> float:
        return float((logits - expected)[allowed].norm() / expected[allowed].norm())

    errors = {name: error(logits(pass_)) for name, logits in contenders.items()}
    if wrong := {name: value for name, value in errors.items() if not value < MOST_ERROR}:
        raise ValueError(f"These do not compute the float network: {wrong}")
    return errors


def measure_cores(subject: Subject) -> Figures:
    """Two hyperthreads of one core would multiply no faster than one."""
    network, engine = subject.checkpoint.network, subject.engine
    products = Arithmetic(network, random_pass(16, subject.checkpoint.config.vocab_size)).int8
    figures: Figures = {}
    loops = {1: Floor(network, engine.kernel, 1), engine.threads: subject.floor}
    calls: dict[tuple[int, str], Callable[[], object]] = {}
    for threads, floor in loops.items():
        calls |= {(threads, PRODUCTS): partial(floor.multiply, products), (threads, READ): floor.read}
    for (threads, name), seconds in medians(calls, subject.rounds).items():
        amount = products if name == PRODUCTS else subject.floor.weight_bytes
        figures.setdefault(str(threads), {})[name] = amount / seconds
    return figures


def cores_table(figures: Figures) -> list[list[str]]:
    rows = [[threads, f"{one[PRODUCTS] / 1e9:.0f}", f"{one[READ] / 1e9:.1f}"] for threads, one in figures.items()]
    return [["Threads", "Billion int8 multiply-adds a second", "GB read a second"], *rows]


def floors(figures: Figures) -> list[float]:
    return list(map(max, figures["ms"][PRODUCTS], figures["ms"][READ]))


def table(figures: Figures) -> list[list[str]]:
    ms, errors = figures["ms"], figures["errors"]

    def ratios(name: str, above: Sequence[float], below: Sequence[float]) -> list[str]:
        return [f"**{name}**", *(f"{a / b:.2f}x" for a, b in zip(above, below, strict=True)), ""]

    rows = [["Rows in the pass", *map(str, figures["rows"]), "Error"]]
    for name, times in ms.items():
        rows.append([f"{name}, ms", *(f"{t:.1f}" for t in times), f"{errors[name]:.3f}" if name in errors else ""])
    if BASELINE in ms:
        rows.append(ratios("Speed against the baseline", ms[BASELINE], ms[OURS]))
    if of_peers := [ms[name] for name in errors if name not in (OURS, BASELINE)]:
        rows.append(ratios("Speed against the best peer", list(map(min, zip(*of_peers, strict=True))), ms[OURS]))
    return [*rows, ratios("Time against the floor", ms[OURS], floors(figures))]
