"""Translation, against what OpenNMT's translate.lua gave."""

import runpy

import pytest
import torch

import torchrelay as tr
from tests.torch7.helpers import OWN, TORCH7, layer, linear, saved
from torchrelay import torch7
from torchrelay.formats.t7 import values as lua

GRU, FEATURES = (OWN / "opennmt" / name / "checkpoint.t7.gz" for name in ("gru", "features"))
CHECKPOINTS = [
    pytest.param(path, id=f"{path.parent.name}/{path.name}", marks=() if path in (GRU, FEATURES) else pytest.mark.slow)
    for path in sorted([*OWN.rglob("checkpoint*"), *TORCH7.rglob("checkpoint*.t7")])
    if path.suffix == ".gz" or not (OWN / "opennmt" / path.parent.name).exists()
]


def lines(checkpoint, name):
    return checkpoint.with_name(f"{name}.txt").read_text(encoding="utf-8").splitlines()


@pytest.fixture(scope="module")
def translator():
    return torch7.load_opennmt(GRU)


@pytest.mark.parametrize("checkpoint", CHECKPOINTS)
def test_words_and_scores_are_opennmts(checkpoint):
    model = torch7.load_opennmt(checkpoint)
    for name, width in ("greedy", 1), ("beam5", 5):
        texts, scores = zip(*model.search(lines(checkpoint, "source"), width, 12), strict=True)
        assert list(texts) == lines(checkpoint, f"translation_{name}")
        if checkpoint.with_name(f"scores_{name}.txt").exists():
            assert scores == pytest.approx(list(map(float, lines(checkpoint, f"scores_{name}"))), abs=0.0051)


@pytest.mark.slow
def test_a_gpu_checkpoint_with_a_stale_mask_translates_before_and_after_its_release(tmp_path):
    checkpoint = torch7.load(GRU)
    for value in lua.walk(checkpoint):
        if (storage := lua.storage_of(value)) is not None:
            storage.cuda = True
        elif isinstance(value, torch7.Object) and value.fields.get("name") == "softmaxAttn":
            value.class_name, value.modules = "onmt.MaskedSoftmax", [layer("Narrow", dimension=2, index=2)]
    source = saved(tmp_path, checkpoint)
    for path in (source, tr.release(source).output):
        assert torch7.load_opennmt(path).translate(lines(GRU, "source"), 5, 12) == lines(GRU, "translation_beam5")


def test_one_sentence_and_a_short_limit(translator):
    sentence, expected = lines(GRU, "source")[0], lines(GRU, "translation_greedy")[0]
    assert translator.translate(sentence, 1) == expected
    assert translator.translate(sentence, 1, max_sent_length=2).split() == expected.split()[:2]
    with pytest.raises(tr.UsageError, match="beam_size"):
        translator.translate(sentence, 0)


def test_forward_gives_the_searchs_score_and_trains(translator):
    sentence = lines(GRU, "source")[0]
    ((text, score),) = translator.search(sentence)
    source = torch.tensor([[translator.source.indices[0][word] for word in sentence.split()]])
    target = torch.tensor([[translator.target.indices[0][word] for word in f"<s> {text} </s>".split()]])
    total = translator(source, target[:, :-1]).gather(2, target[:, 1:, None] - 1).sum()
    assert total.item() == pytest.approx(score, abs=1e-5)
    assert all(gradient.any() for gradient in torch.autograd.grad(total, list(translator.parameters())))


def test_a_placeholder_carries_its_value_over(translator):
    start, colon, percent, end = "\uff5f\uff1a\uff05\uff60"
    sentence = translator.source.encode(f"a {start}url{colon}x{percent}0020y{end}", 1)
    assert sentence.placeholders == {f"{start}url{end}": "x y"}
    assert translator.target.decode([[2], [3]], {"<unk>": "x y"}) == "x y <s>"


def test_missing_features_are_named():
    with pytest.raises(tr.UsageError, match=r"sentence 2, 'fox' has 0 features"):
        torch7.load_opennmt(FEATURES).translate(["", "fox"])


@pytest.mark.parametrize(
    ("options", "encoder", "message"),
    [
        ({"model_type": "lm"}, None, "-model_type lm"),
        ({"data_type": "feattext"}, "Encoder", "-data_type feattext"),
        ({"encoder_type": "cnn"}, "CNNEncoder", "-encoder_type cnn"),
        ({"pdbrnn": True}, "PDBiEncoder", "-encoder_type pdbrnn"),
        ({}, "Encoder", "is damaged"),
    ],
)
def test_other_architectures_are_refused_by_option(options, encoder, message, tmp_path):
    with pytest.raises(tr.FormatError, match=message):
        torch7.load_opennmt(
            saved(tmp_path, {"options": options, "models": {"encoder": {"name": encoder}}, "dicts": {}})
        )


def test_other_files_are_refused(tmp_path):
    with pytest.raises(tr.FormatError, match="not an OpenNMT checkpoint"):
        torch7.load_opennmt(saved(tmp_path, linear(2, 2)))


def test_the_example_answers_line_for_line(root, tmp_path, capsys):
    main = runpy.run_path(str(root / "examples" / "translate_opennmt.py"))["main"]
    (first, second, *_), expected = lines(GRU, "source"), lines(GRU, "translation_beam5")
    arguments = ["-model", str(GRU), "-src", str(tmp_path / "source.txt"), "-beam_size", "5", "-max_sent_length", "12"]
    (tmp_path / "source.txt").write_bytes(f"{first} \r\n\r\n \t\r\n{second}".encode("utf-8-sig"))
    main(arguments)
    assert capsys.readouterr().out == f"{expected[0]}\n\n\n{expected[1]}\n"
    (tmp_path / "source.txt").write_bytes(first.encode("utf-16"))
    with pytest.raises(SystemExit, match="not UTF-8"):
        main(arguments)
