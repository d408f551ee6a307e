"""Fine-tune distilgpt2 with LoRA on 2 devices, finish on 3, merge the adapter, and load the result with transformers.

pip install '.[transformers]' peft
python examples/finetune_language_model.py
"""

import argparse
import tempfile
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    PrinterCallback,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)

import torchrelay as tr
from torchrelay.integrations.transformers import Trainer

SENTENCES = [
    "The relay hands the baton to the next runner.",
    "Train on two devices.",
    "Resume on three, and nothing changes but the speed.",
    "A checkpoint should open anywhere.",
    "The relay hands the baton on, and the race goes on.",
    "Release to any machine.",
]
STEPS = 8


class StopHalfway(TrainerCallback):
    """Stands in for a pre-emption."""

    def on_step_end(self, args, state, control, **_):
        if state.global_step == STEPS // 2:
            control.should_save = control.should_training_stop = True


def train(name, folder, devices, *, resume):
    set_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.eos_token
    lora = LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=32, fan_in_fan_out=True)
    args = TrainingArguments(
        folder / "run",
        per_device_train_batch_size=2,  # the rows that a device holds at a time
        max_steps=STEPS,
        learning_rate=1e-2,
        logging_steps=1,
        disable_tqdm=True,
        use_cpu=torch.cuda.device_count() < 3,
    )
    trainer = Trainer(
        get_peft_model(AutoModelForCausalLM.from_pretrained(name), lora),
        args,
        train_dataset=[tokenizer(sentence) for sentence in SENTENCES],
        data_collator=DataCollatorForLanguageModeling(tokenizer, mlm=False),
        callbacks=[StopHalfway],
        global_batch_size=6,  # the rows of a step, on any number of devices
        devices=devices,
    )
    trainer.remove_callback(PrinterCallback)
    trainer.train(resume_from_checkpoint=resume)
    trainer.save_model(folder / "adapter")
    for entry in [entry for entry in trainer.state.log_history if "loss" in entry][-STEPS // 2 :]:
        print(f"step {entry['step']} on {devices} devices: loss {entry['loss']:.3f}", flush=True)


def main(name, folder):
    train(name, folder, devices=2, resume=False)
    train(name, folder, devices=3, resume=True)

    # torchrelay release adapter -o released --dtype bfloat16 --merge-into distilbert/distilgpt2
    print(tr.release(folder / "adapter", folder / "released", dtype="bfloat16", merge_into=name))

    released = AutoModelForCausalLM.from_pretrained(folder / "released")
    tokenizer = AutoTokenizer.from_pretrained(folder / "released")
    prompt = tokenizer("The relay hands", return_tensors="pt")
    tokens = released.generate(**prompt, max_new_tokens=8, pad_token_id=tokenizer.eos_token_id)
    print(f"Loaded in {released.dtype}: {tokenizer.decode(tokens[0])!r}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hugging Face hub, or a folder")
    with tempfile.TemporaryDirectory() as scratch:
        main(parser.parse_args().model, Path(scratch))
