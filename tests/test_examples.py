"""The examples, run as a user runs them. The others are tested beside their features."""

import re
import subprocess
import sys

from tests.support.jobs import agent, finish


def run(*arguments):
    return subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.PIPE, text=True).stdout


def test_digits_end_to_end_and_under_torchrun(root, tmp_path):
    script = root / "examples" / "train_digits.py"
    output = run(script)
    assert float(re.search(r"Held-out accuracy: ([\d.]+)%", output)[1]) >= 97
    assert float(re.search(r"from one device's: (\S+)", output)[1]) < 1e-10
    assert re.findall(r"epoch +(\d+)", output) == [str(epoch) for epoch in range(1, 13)]

    with agent(2, script, "--epochs=1", f"--folder={tmp_path}") as job:
        losses = [float(re.search(r"epoch +1: loss ([\d.]+)", text)[1]) for text in (finish(job), output)]
    assert abs(losses[0] - losses[1]) < 0.01


def test_language_model(root, tmp_path):
    """On a tiny GPT-2 of its own, so that the tests need no download."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    words = ["<end>", "The", "relay", "hands", "the", "baton", "on", "."]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="."))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>").save_pretrained(tmp_path)
    config = GPT2Config(vocab_size=8, n_positions=16, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    GPT2LMHeadModel(config).save_pretrained(tmp_path)

    output = run(root / "examples" / "finetune_language_model.py", "--model", tmp_path)
    assert re.findall(r"step (\d) on (\d)", output) == [(str(step), "2" if step <= 4 else "3") for step in range(1, 9)]
    assert "Loaded in torch.bfloat16: 'The relay hands" in output
