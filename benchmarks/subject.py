"""What the measures share: the model under test, and the contenders, each made when first needed."""

import re
import tempfile
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from benchmarks import random_checkpoint
from benchmarks.peers import llama_cpp
from benchmarks.peers.baseline import Baseline
from benchmarks.speed.floor import Floor
from lfm2_diffusion.engine.engine import Engine
from lfm2_diffusion.engine.loading import Loader
from lfm2_diffusion.models.model import Checkpoint
from lfm2_diffusion.request.request import Request
from lfm2_diffusion.settings import Settings
from tests.serving import Server, serve


@dataclass
class Subject:
    settings: Settings
    work: Path  # for what is kept between runs
    rounds: int
    prompts: int | None = None  # of each kind; by default all
    llama_server: Path | None = None
    data: Path | None = None  # the folder of the public sets
    servers: ExitStack = field(default_factory=ExitStack)  # closing it stops them

    @property
    def long_rounds(self) -> int:
        """For what takes seconds."""
        return max(self.rounds // 3, 1)

    @cached_property
    def _loader(self) -> Loader:
        return Loader(self.settings, lambda _: None)

    @cached_property
    def checkpoint(self) -> Checkpoint:
        return self._loader.checkpoint("bench")

    @cached_property
    def engine(self) -> Engine:
        return self._loader.engine(self.checkpoint)

    @cached_property
    def baseline(self) -> Baseline:
        return Baseline(self.checkpoint)

    @cached_property
    def floor(self) -> Floor:
        return Floor(self.checkpoint.network, self.engine.kernel, self.engine.threads)

    @cached_property
    def server(self) -> Server:
        return self.servers.enter_context(self.serving())

    @cached_property
    def hollow_server(self) -> Server:
        """The same size of vocabulary over next to no network: one layer, 32 wide."""
        sizes = {"hidden_size": 32, "num_attention_heads": 1, "num_key_value_heads": 1, "intermediate_size": 32}
        layers = {"num_hidden_layers": 1, "layer_types": ["full_attention"], "block_auto_adjust_ff_dim": False}
        vocab_size = {"vocab_size": self.checkpoint.network.table_rows}
        folder = Path(self.servers.enter_context(tempfile.TemporaryDirectory()))
        random_checkpoint.write(folder, random_checkpoint.released_config("lfm2-350m") | sizes | layers | vocab_size)
        return self.servers.enter_context(self.serving(model=folder, cache_dir=folder / "int8"))

    def llama_cpp(self, setting: "llama_cpp.Setting") -> str:
        """The URL of a new server."""
        return self.servers.enter_context(self.llama_cpp_serving(setting)).url

    def llama_cpp_serving(self, setting: "llama_cpp.Setting") -> AbstractContextManager["llama_cpp.Server"]:
        assert self.llama_server
        source = self.checkpoint.source
        if source.merged_lora:
            raise ValueError("llama.cpp would run this model without its LoRA: merge that first.")
        name = re.sub(r"[^\w.-]+", "--", f"{source.origin}-{source.revision or 'local'}").strip("-")
        if not (model := self.work / f"{name}.{setting.weights}.gguf").exists():
            llama_cpp.write_gguf(source.folder, partial := model.with_suffix(".partial"), setting.weights)
            partial.replace(model)
        return llama_cpp.serve(self.llama_server, model, self.engine.threads, setting)

    def serving(self, **changes: object) -> AbstractContextManager[Server]:
        return serve(**self.settings.model_dump(include={"model", "kernel", "threads", "cache_dir"}) | changes)

    def __str__(self) -> str:
        processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
        engine = self.engine
        return f"{engine.config.name}, kernel {engine.kernel}, threads: {engine.threads}, {processor}"

    def request(self, prompt_tokens: int, max_tokens: int = 64) -> Request:
        """Two tokens a pass in blocks of 16, after a prompt of exactly this length, its template included."""
        options = {"max_tokens": max_tokens, "steps": max_tokens // 2, "block_size": 16, "threshold": 1.0}
        options |= {"tolerance": 0.0, "cache": "block"}  # the same passes, whatever the weights say
        if "diffusion" not in self.engine.config.scheme.modes:  # then one token a pass
            options = {"max_tokens": max_tokens, "mode": "ar"}

        def of(words: int) -> Request:
            return Request.model_validate({"prompt": "a" + " a" * words} | options)

        request = of(prompt_tokens - len(self.engine.plan(of(0)).prompt.ids))
        if len(self.engine.plan(request).prompt.ids) != prompt_tokens:
            raise ValueError(f"This tokenizer cannot make a prompt of {prompt_tokens} tokens.")
        return request
