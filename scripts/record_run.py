"""Record the run that greets a visitor, from a running server: python scripts/record_run.py http://127.0.0.1:7860"""

import argparse
import json
from pathlib import Path
from urllib.request import urlopen

RECORDING = Path(__file__).parent.parent / "lfm2_diffusion/static/recording.ndjson"
REQUEST = {"prompt": "What is a rainbow? Answer in one sentence.", "max_tokens": 40, "details": True, "delta": True}
UNSHOWN = {"ids", "confidence", "alternatives", "ms"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    with urlopen(f"{parser.parse_args().url}/api/generate", json.dumps(REQUEST).encode()) as reply:
        lines = [json.loads(line, object_hook=_shown) for line in reply]
    RECORDING.write_text("".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines))
    print(lines[-1]["text"])


def _shown(fields: dict[str, object]) -> dict[str, object]:
    return {name: value for name, value in fields.items() if name not in UNSHOWN}


if __name__ == "__main__":
    main()
