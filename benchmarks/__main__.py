"""Times lfm2-diffusion against the baseline, its peers and the floor, and prints Markdown tables.

python -m benchmarks build/random-lfm2 passes request
"""

import argparse
import json
import subprocess
import sys
from collections.abc import Sequence
from functools import partial
from os import environ
from pathlib import Path

from benchmarks.accuracy import bidirectional, denoising, fidelity, fields, infill, labels, shapes, tools, whole_answers
from benchmarks.public_sets import PublicSets
from benchmarks.speed import batching, features, footprint, levers, limits, modes, passes, serving
from benchmarks.subject import Subject
from lfm2_diffusion.settings import Settings

# Torch's libraries read these once, as they load.
ONLY_AVX2 = {"ONEDNN_MAX_CPU_ISA": "AVX2", "FBGEMM_ENABLE_INSTRUCTIONS": "AVX2", "ATEN_CPU_CAPABILITY": "avx2"}
MEASURES = {
    "cores": (passes.measure_cores, passes.cores_table),
    "passes": (passes.measure, passes.table),
    "request": (serving.measure_request, serving.request_table),
    "overhead": (serving.measure_overhead, serving.overhead_table),
    "pollers": (serving.measure_pollers, serving.pollers_table),
    "start": (footprint.measure_start, footprint.start_table),
    "prompts": (footprint.measure_prompts, footprint.prompts_table),
    "modes": (modes.measure, modes.table),
    "fidelity": (fidelity.measure, fidelity.table),
    "denoising": (denoising.measure, denoising.table),
    "answers": (whole_answers.measure, whole_answers.table),
    "settings": (bidirectional.measure_settings, bidirectional.settings_table),
    "peers": (bidirectional.measure_peers, bidirectional.peers_table),
    "levers": (levers.measure, levers.table),
    "fairness": (batching.measure_fairness, batching.fairness_table),
    "limits": (limits.measure, limits.table),
    "features": (features.measure, features.table),
    "reuse": (batching.measure_reuse, batching.reuse_table),
    "company": (batching.measure_company, batching.company_table),
    "forms": (shapes.measure_forms, shapes.forms_table),
    "grammar": (shapes.measure_grammar, shapes.grammar_table),
    "gaps": (infill.measure_gaps, infill.table),
    "news": (infill.measure_news, infill.table),
    "noise": (infill.measure_noise, infill.table),
    "library": (infill.measure_library, infill.table),
    "human-eval": (infill.measure_human_eval, infill.table),
    "labels": (labels.measure, labels.table),
    "fields": (fields.measure, fields.table),
    "tools": (tools.measure, tools.table),
}


def main(argv: Sequence[str]) -> None:
    arguments = _parser().parse_args(argv)
    if arguments.avx2 and not ONLY_AVX2.items() <= environ.items():
        sys.exit(subprocess.call([sys.executable, "-m", "benchmarks", *argv], env=environ | ONLY_AVX2))

    flags = {"model": arguments.model, "threads": arguments.threads, "kernel": "avx2" if arguments.avx2 else None}
    given = {name: getattr(arguments, name) for name in ("work", "rounds", "prompts", "llama_server", "data")}
    subject = Subject(Settings.read(flags), **given)
    print(subject, end="\n\n")
    arguments.work.mkdir(parents=True, exist_ok=True)
    with subject.servers:
        for name in arguments.measures:
            measure, table = MEASURES[name]
            if name == "passes":
                measure = partial(passes.measure, sizes=arguments.rows, against=arguments.against)
            elif name == "modes":
                measure = partial(modes.measure, only_chat=arguments.only_chat)
            elif name == "denoising":
                measure = partial(denoising.measure, settings=arguments.settings)
            elif name == "settings":
                measure = partial(measure, settings=arguments.settings, part=arguments.part)
            elif name in ("labels", "fields", "tools", "news", "noise", "features"):
                sets = PublicSets(arguments.data or sys.exit(f"`{name}` needs --data."), arguments.part)
                measure = partial(measure, sets=sets, **{"with_peer": arguments.bart} if name == "labels" else {})
            figures = measure(subject)
            (arguments.work / f"{name}{'-avx2' if arguments.avx2 else ''}.json").write_text(json.dumps(figures))
            print(markdown(table(figures)), flush=True)


def markdown(rows: Sequence[Sequence[str]]) -> str:
    heading, *body = (f"| {' | '.join(row)} |\n" for row in rows)
    return "".join([heading, "|---" + "|--:" * (len(rows[0]) - 1) + "|\n", *body])


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("model", help="an LFM2 folder; from `start` on, a trained model such as `smol` or `bert`")
    parser.add_argument("measures", nargs="+", choices=MEASURES)
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 8, 16, 32, 96, 192], help="for `passes`")
    parser.add_argument("--against", nargs="*", choices=["baseline", "peers"], default=["baseline"], help="likewise")
    settings = denoising.SETTINGS | bidirectional.SETTINGS
    parser.add_argument("--settings", nargs="+", choices=settings, default=["default"], help="`denoising`, `settings`")
    peer_in = "`start`, `modes`, `fidelity` and `forms`"
    parser.add_argument("--llama-server", type=Path, help=f"the program, as a peer in {peer_in}")
    parser.add_argument("--only-chat", action="store_true", help="for `modes`")
    parser.add_argument("--data", type=Path, help="the folder of the public sets")
    parser.add_argument("--part", choices=["tune", "test"], default="test", help="of those sets")
    parser.add_argument("--bart", action="store_true", help=f"{labels.PEER} as a peer in `labels`")
    parser.add_argument("--prompts", type=int, help="fewer of each kind")
    parser.add_argument("--avx2", action="store_true", help="hold our kernel and the baseline to AVX2")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=15, help="what takes seconds gets a third as many")
    parser.add_argument("--work", type=Path, default=Path("build/benchmarks"), help="for figures and converted models")
    return parser


if __name__ == "__main__":
    main(sys.argv[1:])
