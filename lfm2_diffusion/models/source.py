"""A checkpoint's folder, and what every family reads from it alike: tokenizer, chat template and end ids."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import tokenizers
from pydantic import Field, NonNegativeInt

from lfm2_diffusion.errors import LoadError
from lfm2_diffusion.fields import NullIsDefault
from lfm2_diffusion.models.files import read_config
from lfm2_diffusion.text.chat import ChatTemplate
from lfm2_diffusion.text.tokenizer import Tokenizer


class Token(NullIsDefault):
    content: str
    special: bool = False


class _NamedTemplate(NullIsDefault):
    name: str
    template: str


class TokenizerConfig(NullIsDefault):
    chat_template: str | list[_NamedTemplate] = ""
    bos_token: str | Token = ""
    eos_token: str | Token = ""
    pad_token: str | Token = ""
    unk_token: str | Token = ""
    tokenizer_class: str = ""
    legacy: bool = False
    add_prefix_space: bool = True
    added_tokens_decoder: dict[int, Token] = {}  # noqa: RUF012

    @property
    def spellings(self) -> dict[str, str]:
        tokens = {"bos_token": self.bos_token, "eos_token": self.eos_token, "pad_token": self.pad_token}
        tokens["unk_token"] = self.unk_token
        return {name: token.content if isinstance(token, Token) else token for name, token in tokens.items()}


class Ends(NullIsDefault):
    eos_token_id: NonNegativeInt | list[NonNegativeInt] = []  # noqa: RUF012

    @property
    def eos_token_ids(self) -> list[int]:
        return self.eos_token_id if isinstance(self.eos_token_id, list) else [self.eos_token_id]


class Generation(Ends):
    """What `transformers` has where the file is silent."""

    do_sample: bool = False
    temperature: float = Field(1.0, ge=0)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: NonNegativeInt = 50


@dataclass(frozen=True)
class Source:
    folder: Path  # of the config and the weights
    name: str
    merged_lora: Path | None = None  # of a PEFT adapter that belongs to the model; it may be `folder`
    conversion: Path | None = None  # of a denoiser that `convert` made
    origin: str = ""  # the Hub id or the path that finds the model again, without its denoiser
    revision: str | None = None

    def file(self, name: str) -> Path:
        """An adapter may bring its own tokenizer and template."""
        return (
            self.merged_lora / name if self.merged_lora and (self.merged_lora / name).exists() else self.folder / name
        )

    @cached_property
    def tokenizer_config(self) -> TokenizerConfig:
        path = self.file("tokenizer_config.json")
        return read_config(path, TokenizerConfig) if path.exists() else TokenizerConfig()

    def tokenizer_library(self) -> tokenizers.Tokenizer:
        try:
            return tokenizers.Tokenizer.from_str(self.file("tokenizer.json").read_text(encoding="utf-8-sig"))
        except Exception as error:  # the library raises no narrower kind
            raise LoadError("tokenizer.json is missing, cut short or no tokenizer: fetch that file again.") from error

    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.tokenizer_library())

    def template(self, name: str = "default") -> str:
        """From either place where `transformers` looks. Empty if there is none."""
        template, is_default = self.tokenizer_config.chat_template, name == "default"
        own_file = self.file("chat_template.jinja" if is_default else f"additional_chat_templates/{name}.jinja")
        if own_file.exists():
            return own_file.read_text(encoding="utf-8-sig", errors="replace")
        if isinstance(template, list):
            return next((named.template for named in template if named.name == name), "")
        return template * is_default

    def chat_template(
        self, tokenizer: Tokenizer, default_system: str | None = None, fallback: str = ""
    ) -> ChatTemplate:
        if not (template := self.template() or fallback):
            raise LoadError(
                "The model has no chat template, in chat_template.jinja or tokenizer_config.json: fetch that file, "
                "or if this is a base model, choose its chat or instruct version."
            )
        return ChatTemplate(
            tokenizer, template, self.tokenizer_config.spellings, default_system, self.template("tool_use")
        )

    def sampling(self) -> dict[str, float]:
        """As generation_config.json asks for it, by the request's names."""
        path = self.file("generation_config.json")
        stated = read_config(path, Generation) if path.exists() else None
        return stated.model_dump(include={"temperature", "top_p", "top_k"}) if stated and stated.do_sample else {}

    def eos_token_ids(self, known: Collection[int | None], vocab_size: int) -> tuple[int, ...]:
        """`known`, and then those of generation_config.json."""
        path = self.file("generation_config.json")
        stated = read_config(path, Ends).eos_token_ids if path.exists() else []
        return tuple(dict.fromkeys(token for token in (*known, *stated) if token is not None and token < vocab_size))
