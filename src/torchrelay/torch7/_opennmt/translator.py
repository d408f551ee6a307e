"""An OpenNMT model as a module that translates text."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple, overload

import torch
from torch import Tensor, nn

from torchrelay._errors import UsageError
from torchrelay.torch7._opennmt.model import Decoder, Encoder
from torchrelay.torch7._opennmt.search import beam_search
from torchrelay.torch7._opennmt.text import Vocabulary

_BATCH = 30  # sentences, as in translate.lua


class Translation(NamedTuple):
    text: str
    score: float  # its log-probability; 0 for an empty sentence


class Translator(nn.Module):
    """An OpenNMT translation model, as `load_opennmt` returns it.

    Attributes:
        source: The vocabulary of the input. `source.indices[0]` maps words to indices, which count from 1, and
            `source.labels[0]` lists the words. Further entries are those of the word features.
        target: The vocabulary of the output.

    Example:
        def translate(translator: torch7.Translator, lines: list[str]) -> list[str]:
            return translator.translate(lines, beam_size=5)
    """

    def __init__(self, encoder: Encoder, decoder: Decoder, source: Vocabulary, target: Vocabulary) -> None:
        super().__init__()
        self.encoder, self.decoder, self.source, self.target = encoder, decoder, source, target

    def forward(self, source: Tensor, target: Tensor) -> Tensor:
        """For training: the log-probabilities of the word after each one of `target`, as batch x length x words.

        Both are indices of the shape batch x length, with a last dimension for a word and its features if the model has
        those. `target` starts with `<s>`. The sources of one batch must be equally long, since nothing masks padding.
        """
        source, target = (each[..., None] if each.dim() == 2 else each for each in (source, target))
        state, outputs = self.decoder.start(*self.encoder(source)), []
        for token in target.unbind(1):
            (words, *_), state = self.decoder(token, state)
            outputs.append(words)
        return torch.stack(outputs, 1)

    @overload
    def translate(self, sentences: str, beam_size: int = 5, max_sent_length: int = 250) -> str: ...  # type: ignore[overload-overlap]

    @overload
    def translate(self, sentences: Iterable[str], beam_size: int = 5, max_sent_length: int = 250) -> list[str]: ...

    def translate(self, sentences: Iterable[str], beam_size: int = 5, max_sent_length: int = 250) -> str | list[str]:
        """What `translate.lua` writes for one sentence, or for each of several. An empty one stays empty.

        Args:
            sentences: Text that is tokenised as the training data was, with spaces between the words.
            beam_size: How many hypotheses to follow. 1 is greedy search.
            max_sent_length: The most words in a translation.
        """
        texts = [each.text for each in self.search(sentences, beam_size, max_sent_length)]
        return texts[0] if isinstance(sentences, str) else texts

    def search(self, sentences: Iterable[str], beam_size: int = 5, max_sent_length: int = 250) -> list[Translation]:
        """As `translate`, but a list of pairs `(text, score)`. The score is the log-probability."""
        for name, value in {"beam_size": beam_size, "max_sent_length": max_sent_length}.items():
            if not isinstance(value, int) or value < 1:
                raise UsageError(f"{name} must be a whole number of at least 1, not {value!r}.")
        lines = [sentences] if isinstance(sentences, str) else sentences
        encoded = [self.source.encode(line, number) for number, line in enumerate(lines, 1)]
        # Sentences of one length need no padding, so a translation cannot depend on its neighbours.
        by_length = defaultdict(list)
        for at, sentence in enumerate(encoded):
            if sentence.tokens:
                by_length[len(sentence.tokens)].append(at)
        results = [Translation("", 0.0)] * len(encoded)
        device, features, training = next(self.parameters()).device, len(self.target.labels) - 1, self.training
        try:
            with torch.no_grad():
                self.eval()
                for batch in (
                    same[at : at + _BATCH] for same in by_length.values() for at in range(0, len(same), _BATCH)
                ):
                    source = torch.tensor([encoded[at].tokens for at in batch], device=device)
                    state = self.decoder.start(*self.encoder(source))
                    found = beam_search(self.decoder, state, features, beam_size, max_sent_length)
                    for at, (tokens, score) in zip(batch, found, strict=True):
                        results[at] = Translation(self.target.decode(tokens, encoded[at].placeholders), score)
        finally:
            self.train(training)
        return results
