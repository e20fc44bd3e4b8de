"""Chooses the tokenizer implementation for a model's files."""

from klts.errors import KltsError
from klts.models.hub import PROCESSOR_CHAT_TEMPLATE, ModelFiles
from klts.text import sentencepiece_tokenizer
from klts.text.byte_tokenizer import build_byte_tokenizer
from klts.text.chat import ChatFormat
from klts.text.tokenizer import Tokenizer
from klts.text.transformers_tokenizer import TransformersTokenizer, load_transformers_tokenizer

SENTENCEPIECE_FILE = "spiece.model"
_TOKENIZER_FILES = ("tokenizer.json", SENTENCEPIECE_FILE, "tokenizer.model", "vocab.json")


def load_tokenizer(files: ModelFiles, embedding_size: int) -> tuple[Tokenizer, ChatFormat | None]:
    """Returns the tokenizer of a model with `embedding_size` tokens, and its chat format if it has one."""
    is_byte_level = files.read_json("tokenizer_config.json").get("tokenizer_class") == "ByT5Tokenizer"
    if not is_byte_level and not any((files.directory / name).is_file() for name in _TOKENIZER_FILES):
        raise KltsError(f"{files.directory} has no tokenizer (tokenizer.json)")
    tokenizer, chat_format = _load_sentencepiece(files, embedding_size), None
    if tokenizer is None:
        inner = build_byte_tokenizer() if is_byte_level else load_transformers_tokenizer(files.directory)
        if not inner.chat_template and "text_config" in files.read_config():
            inner.chat_template = files.read_json(PROCESSOR_CHAT_TEMPLATE).get("chat_template")
        tokenizer, chat_format = TransformersTokenizer(inner), ChatFormat(inner) if inner.chat_template else None
    tokenizer.is_byte_level = is_byte_level
    tokenizer.embedding_size = embedding_size
    return tokenizer, chat_format


def _load_sentencepiece(files: ModelFiles, embedding_size: int) -> Tokenizer | None:
    """For a SentencePiece model that transformers would change, such as mT5's, which has byte fallback."""
    if not (files.directory / SENTENCEPIECE_FILE).is_file():
        return None
    model = sentencepiece_tokenizer.read_model(files.directory / SENTENCEPIECE_FILE)
    if sentencepiece_tokenizer.has_t5_options(model):
        return None
    config = files.read_json("tokenizer_config.json")
    extra_id_count = sentencepiece_tokenizer.count_extra_ids(model, embedding_size)
    sentencepiece_tokenizer.append_sentinels(model, min(extra_id_count, config.get("extra_ids", extra_id_count)))
    added = {i: {"content": text} for text, i in files.read_json("added_tokens.json").items()}
    added |= {int(i): token for i, token in config.get("added_tokens_decoder", {}).items()}
    added |= {token["id"]: token for token in files.read_json("tokenizer.json").get("added_tokens", [])}
    return sentencepiece_tokenizer.SentencePieceTokenizer(
        model.SerializeToString(),
        added_tokens={i: token["content"] for i, token in added.items()},
        special_ids={i for i, token in added.items() if token.get("special")},
    )
