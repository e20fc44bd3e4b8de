"""Splits text into words, in any script."""

import unicodedata

import regex

# Chinese, Japanese and Thai have no spaces between words, so each character, with its combining marks, is one word.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_WORD = regex.compile(rf"[{_UNSPACED}]\p{{M}}*|(?:(?![{_UNSPACED}])[\p{{L}}\p{{N}}_]\p{{M}}*)+")


def split_words(text: str) -> list[str]:
    """Returns the words of `text`, case-folded and in Unicode normal form C."""
    return _WORD.findall(unicodedata.normalize("NFC", unicodedata.normalize("NFD", text).casefold()))
