"""A Llama's tokenizer. Of Llama 2's kind, `transformers` takes only the vocabulary and merges from tokenizer.json."""

from tokenizers import pre_tokenizers

from lfm2_diffusion.models.source import Source
from lfm2_diffusion.text.tokenizer import SPACE, Tokenizer


def read(source: Source) -> Tokenizer:
    library, config = source.tokenizer_library(), source.tokenizer_config
    # Some byte-level tokenizers name that class too, and have no such token.
    if config.tokenizer_class.startswith("LlamaTokenizer") and library.token_to_id(SPACE) is not None:
        scheme = "never" if not config.add_prefix_space else "always" if config.legacy else "first"
        library.normalizer = None
        library.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, prepend_scheme=scheme, split=False)
    return Tokenizer(library)
