"""The optional corpus of files with known results, which lies beside the checkout."""

from pathlib import Path

import pytest

CORPUS = Path(__file__).parents[3] / "shared" / "corpus"

needs_corpus = pytest.mark.skipif(not CORPUS.is_dir(), reason="../shared/corpus is absent")


def corpus_files(pattern):
    """Parameters for every corpus path that matches `pattern`, or one skipped parameter if there is no corpus."""
    if not CORPUS.is_dir():
        return [pytest.param(None, marks=needs_corpus, id="no-corpus")]
    paths = sorted(CORPUS.glob(pattern))
    assert paths, f"nothing in the corpus matches {pattern}"
    return [pytest.param(path, id=path.relative_to(CORPUS).as_posix()) for path in paths]
