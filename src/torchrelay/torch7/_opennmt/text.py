"""OpenNMT's text: words with their features, and placeholders."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from torchrelay._errors import UsageError
from torchrelay._text import counted, quoted

# Positions in every vocabulary, counted from 1.
UNKNOWN, START, END = 2, 3, 4

_FEATURE = "\N{HALFWIDTH FORMS LIGHT VERTICAL}"
_OPEN, _CLOSE = "\N{FULLWIDTH LEFT WHITE PARENTHESIS}", "\N{FULLWIDTH RIGHT WHITE PARENTHESIS}"
_PLACEHOLDER = re.compile(f"([^{_OPEN}]*{_OPEN})([^{_CLOSE}]*)({_CLOSE}.*)")
_ESCAPE = re.compile("\N{FULLWIDTH PERCENT SIGN}([0-9]{4})")
_TOKEN = re.compile(r"\S+", re.ASCII)  # a no-break space is part of a word

Token = list[int]  # the index of a word, then those of its features


class Sentence(NamedTuple):
    tokens: list[Token]
    placeholders: dict[str, str]  # what to put in their place in the translation


@dataclass(frozen=True)
class Vocabulary:
    """One language's labels: those of its words, and then those of each feature."""

    labels: list[list[str]]
    indices: list[dict[str, int]]

    def encode(self, line: str, number: int) -> Sentence:
        sentence = Sentence([], {})
        for token in _TOKEN.findall(line.removeprefix("\N{BYTE ORDER MARK}")):
            word, *features = token.split(_FEATURE)
            if not word:
                continue
            if found := _PLACEHOLDER.fullmatch(word):
                name, *value = found[2].split("\N{FULLWIDTH COLON}")
                text = _ESCAPE.sub(lambda code: chr(int(code[1], 16)), value[0]) if value else word
                word = found[1] + name + found[3]
                sentence.placeholders[word] = text
            if len(self.indices) == 1:
                features = []  # OpenNMT ignores those that the model has no use for
            elif len(features) != len(self.indices) - 1:
                raise UsageError(
                    f"In sentence {number}, {quoted(token)} has {counted(len(features), 'feature')}, and the model "
                    f"needs {len(self.indices) - 1}. Write each after the word, with the separator U+FFE8."
                )
            pairs = zip(self.indices, [word, *features], strict=True)
            sentence.tokens.append([indices.get(label, UNKNOWN) for indices, label in pairs])
        return sentence

    def decode(self, tokens: list[Token], placeholders: dict[str, str]) -> str:
        texts = ([labels[index - 1] for labels, index in zip(self.labels, token, strict=True)] for token in tokens)
        return " ".join(_FEATURE.join([placeholders.get(word, word), *features]) for word, *features in texts)
