"""The trainers of TRL and sentence-transformers, with steps of 4 rows. With `devices=None` they are the stock ones."""

import random

import torch

from tests.integrations import tiny

WORDS = [f"w{index}" for index in range(tiny.VOCABULARY - 3)]
SETTINGS = {"use_cpu": True, "bf16": False, "report_to": [], "save_strategy": "no", "disable_tqdm": True}
SETTINGS |= {"optim": "sgd", "learning_rate": 0.3, "max_steps": 2, "logging_steps": 1, "gradient_checkpointing": False}


def tokenizer():
    import tokenizers
    import transformers

    vocabulary = {word: index for index, word in enumerate(["<pad>", "<unk>", "<eos>", *WORDS])}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "eos_token": "<eos>", "model_input_names": ["input_ids", "attention_mask"]}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special)


def texts(*columns, **more):
    import datasets

    draw = random.Random(0)
    data = {name: [" ".join(draw.choices(WORDS, k=draw.randint(2, 5))) + " " for _ in range(12)] for name in columns}
    return datasets.Dataset.from_dict(data | more)


def by_place(completions, **_):
    return [float(index % 3 + len(text) % 2) for index, text in enumerate(completions)]


def sharing_rollouts(trainer, rounds):
    """Sampling draws other tokens than the stock trainer's, so a second trainer is given those of the first."""
    own, replayed = trainer._generate_single_turn, iter(list(rounds))

    def generate(prompts, *args, **kwargs):
        if (found := next(replayed, None)) is None:
            rounds.append(found := (prompts, own(prompts, *args, **kwargs)))
        assert found[0] == prompts
        torch.manual_seed(0)  # The completions are shuffled next.
        return found[1]

    trainer._generate_single_turn = generate
    return trainer


def built(stock, devices, *args, **kwargs):
    import transformers

    from torchrelay.integrations.transformers import RelayMixin

    kwargs |= {"global_batch_size": 4, "devices": devices} if devices else {}
    trainer = (type(stock.__name__, (RelayMixin, stock), {}) if devices else stock)(*args, **kwargs)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def of_trl(name, folder, devices, micro=2, **settings):
    import trl

    import torchrelay.integrations.transformers  # noqa: F401 (before the config is made)

    base = folder / "base"
    if not base.exists():
        tiny.model("CausalLM", "llama", initializer_range=0.3).save_pretrained(base)
    given = {"model": str(base), "processing_class": tokenizer()}
    columns = {"SFT": ["text"], "DPO": ["prompt", "chosen", "rejected"], "Reward": ["chosen", "rejected"]}
    given["train_dataset"] = texts(*columns.get(name, ["prompt"]))
    if name == "KTO":
        given["train_dataset"] = texts("prompt", "completion", label=[True, False, False] * 4)
    elif name == "Reward":
        given["model"] = tiny.model("SequenceClassification", "llama", num_labels=1)
    elif name == "Distillation":
        given["teacher_model"] = tiny.model("CausalLM", "llama")
    elif name in ("GRPO", "RLOO"):
        given["reward_funcs"] = [by_place, tiny.model("SequenceClassification", "llama", num_labels=1)]
        given["reward_processing_classes"] = [None, tokenizer()]
    if name in ("GRPO", "RLOO", "Distillation"):
        settings = {"max_completion_length": 3} | settings
    if name == "Distillation":
        settings["generation_kwargs"] = {"do_sample": False}
    if not devices:
        settings.pop("gradient_accumulation_steps", None)
    settings = SETTINGS | {"per_device_train_batch_size": micro if devices else 4} | settings
    args = getattr(trl, f"{name}Config")(str(folder / "run"), **settings)
    torch.manual_seed(0)
    return built(getattr(trl, f"{name}Trainer"), devices, args=args, **given)


def of_sentence_transformers(folder, devices, **settings):
    import sentence_transformers as st
    import transformers
    from sentence_transformers.sentence_transformer import evaluation, losses

    torch.manual_seed(0)
    if not (folder / "base").exists():
        transformers.BertModel(tiny.config("bert")).save_pretrained(folder / "base")
        tokenizer().save_pretrained(folder / "base")
    model, data = st.SentenceTransformer(str(folder / "base"), device="cpu"), texts("anchor", "positive")
    settings = SETTINGS | {"per_device_train_batch_size": 2 if devices else 4} | settings
    args = st.SentenceTransformerTrainingArguments(str(folder / "run"), **settings)
    evaluator = evaluation.TranslationEvaluator(list(data["anchor"]), list(data["positive"]), write_csv=False)
    given = {
        "eval_dataset": data,
        "train_dataset": data,
        "loss": losses.MultipleNegativesRankingLoss(model),
        "evaluator": evaluator,
    }
    return built(st.SentenceTransformerTrainer, devices, model, args, **given)


def sampling(folder, devices):
    """GRPO, whose rounds of completions last four steps, and whose reference model follows the trained one."""
    settings = {"num_generations": 2, "steps_per_generation": 2, "num_iterations": 2}
    settings |= {"beta": 0.1, "sync_ref_model": True, "ref_model_sync_steps": 1}
    return of_trl("GRPO", folder, devices, max_steps=5, save_strategy="steps", save_steps=3, **settings)
