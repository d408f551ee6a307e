import json

import pytest

from torchrelay.weights.loader import asking


@pytest.fixture(autouse=True)
def questions(request, monkeypatch):
    """The questions that were put to transformers. They are answered in this process, which saves seconds for each."""
    asked = []

    def answer(question):
        from torchrelay.weights.loader import probe

        asked.append(question)
        try:
            return json.dumps(probe.describe(**json.loads(question)))
        except LookupError as error:
            raise ChildProcessError(error) from error

    if "own_process" not in request.node.name:
        monkeypatch.setattr(asking, "_answer", answer)
    return asked
