"""Every fenced example of the Markdown pages either runs and is checked, or is one of `CANNOT_RUN`.

- An `sh`, `python` or `js` example shows lines of its output after `# -> ` or `// -> `, with `...` for any text.
- A `json` example is a body for `POST /api/generate`.
- Examples meet the toy model. With `causal` after the language, they meet a random model that has every mode.
- In `sh`, a command that goes on over several lines indents the later ones.
"""

import json
import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.serving import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
FENCE = re.compile(r"^( *)```(.*)\n((?s:.*?))^\1```$", re.MULTILINE)
OUTPUT = re.compile(r"^(?:#|//) -> (.*)$", re.MULTILINE)
SERVER = re.compile(r"(?:127\.0\.0\.1|localhost):7860")
RUNNERS = {"sh": ["sh", "-ec"], "python": [sys.executable, "-c"], "js": ["node", "--input-type=module", "-e"]}
PICTURES = {"text", "mermaid"}
CANNOT_RUN = (
    *("docker ", "systemctl ", "cp deploy/", "python deploy/", "hf "),  # these change the system or an account
    *("make ", "pip ", "python3 -m venv ", "npm ", "pytest", ".ci/run"),  # these install, or run the tests
    *("python -m benchmarks", "python benchmarks/", "benchmarks/"),  # these take minutes
    *("lfm2-diffusion serve --model ", "lfm2-diffusion convert "),  # these download a model
)


@dataclass(frozen=True)
class Example:
    place: str
    language: str
    code: str
    model: str = "toy"

    @property
    def shown(self):
        return OUTPUT.findall(self.code)

    @property
    def exemptions(self):
        """For each shell command, whether it cannot run. Leading variables and a program's `bin` do not count."""
        commands = re.findall(r"^(?=[^\s#])(?:[A-Z0-9_]+=\S* )*(?:\S*/bin/)?(.*)", self.code, re.MULTILINE)
        return [command.startswith(CANNOT_RUN) for command in commands] if self.language == "sh" else []

    @property
    def is_exempt(self):
        return self.language in PICTURES or set(self.exemptions) == {True}

    @property
    def fault(self):
        """Why an example that is not exempt cannot be checked."""
        if self.language == "json":
            return None
        if self.language not in RUNNERS:
            return f"Its language must be one of {[*RUNNERS, 'json', *sorted(PICTURES)]}."
        if any(self.exemptions):
            return "It mixes commands that can run with commands that cannot: split it."
        if not any(line.strip(". ") for line in self.shown):
            return "It shows no output after `# ->`, and is not in CANNOT_RUN."
        if "://" in re.sub(f"http://{SERVER.pattern}", "", self.code):
            return "It names an address other than the local server's."
        return None


def examples_of(name, text):
    for fence in FENCE.finditer(text):
        indent, label, code = fence.groups()
        line = text.count("\n", 0, fence.start()) + 1
        language, *model = label.split() or [""]
        yield Example(f"{name}:{line}", language, re.sub(f"(?m)^{indent}", "", code), *model)


def first_missing(shown, printed):
    """The first of the `shown` lines that `printed` lacks. They must come in order, with any others between."""
    rest = iter(printed.splitlines())
    for line in shown:
        pattern = re.compile(".*".join(map(re.escape, line.split("..."))))
        if not any(map(pattern.fullmatch, rest)):
            return line
    return None


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def run(command, folder, variables):
    """Its standard output. That goes through a file, which a server left in the background cannot hold open."""
    out, errors = folder / "stdout", folder / "stderr"
    with out.open("w") as stdout, errors.open("w") as stderr:
        streams = {"stdin": subprocess.DEVNULL, "stdout": stdout, "stderr": stderr}
        process = subprocess.Popen(command, cwd=folder, env=os.environ | variables, process_group=0, **streams)
    try:
        assert process.wait(180) == 0, errors.read_text(encoding="utf-8")
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    return out.read_text(encoding="utf-8")


EXAMPLES = [one for page in PAGES for one in examples_of(page.relative_to(ROOT), page.read_text(encoding="utf-8"))]


@pytest.mark.parametrize("example", [one for one in EXAMPLES if not one.is_exempt], ids=lambda one: one.place)
def test_an_example_does_what_its_page_shows(example, request, tmp_path):
    assert example.fault is None
    server = request.getfixturevalue(f"{example.model}_server")
    if example.language == "json":
        assert server.generate(**json.loads(example.code))[-1].get("text")
        return

    port = free_port() if "lfm2-diffusion serve" in example.code else server.port
    variables = {
        "LFM2_MODEL": str(request.getfixturevalue(f"{example.model}_folder")),
        "LFM2_THREADS": "1",
        "PORT": str(port),
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "PYTHONPATH": str(ROOT),
        # An example that names a real model fails, where it would otherwise download or load it.
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_CACHE": str(tmp_path / "hub"),
    }
    printed = run([*RUNNERS[example.language], SERVER.sub(f"127.0.0.1:{port}", example.code)], tmp_path, variables)
    assert first_missing(example.shown, printed) is None, printed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_fence_escapes_the_search(page):
    assert not re.search("```|~~~", FENCE.sub("", page.read_text(encoding="utf-8")))


@pytest.mark.parametrize(
    ("label", "code", "fault"),
    [
        ("sh", "lfm2-diffusion models", "shows no output"),
        ("python", "print(1)\n# -> ...", "shows no output"),
        ("sh", "make run\nlfm2-diffusion models\n# -> smol", "mixes commands"),
        ("sh", "curl https://example.invalid\n# -> Hi", "names an address"),
        ("bash", "make run", "Its language"),
        ("", "make run", "Its language"),
    ],
)
def test_an_example_that_is_neither_checked_nor_exempt_is_a_fault(label, code, fault):
    [example] = examples_of("page", f"```{label}\n{code}\n```\n")
    assert not example.is_exempt and fault in example.fault


def test_shown_lines_must_be_whole_and_in_order():
    printed = "one\ntwo and three\nfour\n"
    assert first_missing(["two ... three", "four"], printed) is None
    assert first_missing(["two"], printed) == "two"
    assert first_missing(["four", "one"], printed) == "one"
