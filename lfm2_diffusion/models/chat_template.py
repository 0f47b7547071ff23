"""A checkpoint's own chat template, from either place where checkpoints keep it."""

from pathlib import Path

from pydantic import BaseModel

from lfm2_diffusion.errors import LoadError
from lfm2_diffusion.models.checkpoint import read_config
from lfm2_diffusion.text.chat import ChatFormat
from lfm2_diffusion.text.tokenizer import Tokenizer


class _Token(BaseModel):
    content: str


class _NamedTemplate(BaseModel):
    name: str
    template: str


class TokenizerConfig(BaseModel):
    chat_template: str | list[_NamedTemplate] = ""
    bos_token: str | _Token | None = None
    eos_token: str | _Token | None = None

    @classmethod
    def of(cls, folder: Path) -> "TokenizerConfig":
        path = folder / "tokenizer_config.json"
        return read_config(path, cls) if path.exists() else cls()

    @property
    def spellings(self) -> dict[str, str]:
        tokens = {"bos_token": self.bos_token, "eos_token": self.eos_token}
        return {name: token.content if isinstance(token, _Token) else token or "" for name, token in tokens.items()}


def read_chat_format(folder: Path, tokenizer: Tokenizer, default_system: str | None = None) -> ChatFormat:
    config, own_file = TokenizerConfig.of(folder), folder / "chat_template.jinja"
    template = own_file.read_text(encoding="utf-8-sig", errors="replace") if own_file.exists() else config.chat_template
    if isinstance(template, list):
        template = next((named.template for named in template if named.name == "default"), "")
    if not template:
        raise LoadError("The model has no chat template: fetch its chat_template.jinja or tokenizer_config.json.")
    return ChatFormat(tokenizer, template, config.spellings, default_system)
