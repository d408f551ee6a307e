"""The examples, run as a user runs them. The others are tested beside their features."""

import re
import subprocess
import sys

import pytest

from tests.support.jobs import agent, finish

pytestmark = pytest.mark.slow


def run(*arguments):
    """An example must give no warning of ours."""
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    assert done.returncode == 0 and "TorchrelayWarning" not in done.stderr, done.stderr
    return done.stdout


def test_digits_end_to_end_and_under_torchrun(root, tmp_path):
    script = root / "examples" / "train_digits.py"
    output = run(script)
    assert "bit for bit: 16 of 16 tensors" in output
    assert float(re.search(r"Held-out accuracy: ([\d.]+)%", output)[1]) >= 97
    assert float(re.search(r"from one device's: (\S+)", output)[1]) < 1e-10
    lines = re.findall(r"  step .*", output)
    assert len(lines) == 16 and lines[:8] == lines[8:]

    with agent(2, script, "--steps=30", f"--folder={tmp_path}") as job:
        assert lines[0] in finish(job)


@pytest.mark.parametrize(("name", "where"), [("train_clip", "own forward"), ("train_vq_vae", "layer 'codebook'")])
def test_models_whose_samples_mix(name, where, root):
    done = subprocess.run([sys.executable, root / "examples" / f"{name}.py"], capture_output=True, text=True)
    assert done.returncode == 0 and done.stderr.count("TorchrelayWarning") == 1 and where in done.stderr, done.stderr
    assert float(re.search(r"from one device's weights: (\S+)", done.stdout)[1]) < 1e-9


def test_speech(root):
    output = run(root / "examples" / "train_speech.py")
    assert re.findall(r"on (\d) devices", output) == list("222333")
    assert int(re.search(r"transcribed exactly: (\d+)%", output)[1]) >= 80


def test_contrastive_embeddings(root, tmp_path):
    """On a tiny BERT of its own, so that the tests need no download."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import BertConfig, BertModel, PreTrainedTokenizerFast

    words = ["[PAD]", "[UNK]", "two", "three", "four", "five", "Oslo", "Lima", "Cairo", "Perth", "rugs", "lamps"]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="[PAD]").save_pretrained(tmp_path)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    BertModel(BertConfig(vocab_size=len(words), **sizes)).save_pretrained(tmp_path)

    output = run(root / "examples" / "contrastive_embeddings.py", "--model", tmp_path, "--devices=1")
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", output)]
    assert len(losses) == 4 and losses[-1] < losses[0] and "for 1,024 pairs a step" in output


def test_pretraining_on_a_stream_through_pre_emptions(root):
    output = run(root / "examples" / "pretrain_gpt.py")
    assert re.findall(r"step (\d+), epoch (\d)", output) == [
        ("60", "1"),
        ("11", "0"),
        ("37", "1"),
        ("50", "1"),
        ("60", "1"),
    ]
    assert "bit for bit: 30 of 30 tensors" in output
