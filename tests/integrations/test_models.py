"""Stock models of transformers need no rules. The oracle is the same model on one device."""

import copy
import pickle
import sys
from contextlib import nullcontext

import pytest
import torch

import torchrelay as tr
from tests.integrations import mixing, tiny

pytestmark = pytest.mark.slow

FAMILIES = {
    "CausalLM": "llama gpt2 gpt_neox opt bloom qwen3 gemma2 phi falcon mixtral mamba bart bert",
    "MaskedLM": "bert roberta distilbert albert electra deberta-v2 modernbert",
    "Seq2SeqLM": "t5 bart marian",
    "SequenceClassification": "bert distilbert llama gpt2 bart",
    "TokenClassification": "bert llama t5",
    "QuestionAnswering": "bert distilbert llama bart",
    "MultipleChoice": "bert",
    "PreTraining": "bert",
    "ImageClassification": "vit beit",
}
SEGFORMER = {"num_encoder_blocks": 1, "hidden_sizes": [8], "num_attention_heads": [1], "sr_ratios": [1], "depths": [1]}
CASES = [
    *((head, family, {}) for head, families in FAMILIES.items() for family in families.split()),
    ("ImageClassification", "resnet", tiny.CONVOLUTIONS),
    ("SemanticSegmentation", "segformer", SEGFORMER | {"decoder_hidden_size": 8}),
    ("AudioClassification", "wav2vec2", tiny.SPEECH),
    ("CTC", "wav2vec2", tiny.SPEECH | {"ctc_loss_reduction": "mean"}),
    ("CTC", "hubert", tiny.SPEECH | {"ctc_loss_reduction": "sum"}),
]


def results(model, *args, **kwargs):
    model.zero_grad()
    output = model(*args, **kwargs)
    output[0].backward()
    parts = output if isinstance(output, tuple) else output.values()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return [part for part in parts if isinstance(part, torch.Tensor)], gradients


def allowing_for(head):
    """These heads add two means over different numbers of targets, so they need the whole batch."""
    return mixing.repairing() if head in ("QuestionAnswering", "PreTraining") else nullcontext()


def assert_same(model, batch, devices=1, **options):
    options = {"micro_batch_size": 2} | options
    ours = tr.parallelize(copy.deepcopy(model), devices, **options)
    for extra in {}, {"num_items_in_batch": torch.tensor(23)}:
        torch.testing.assert_close(
            results(ours, **batch, **extra), results(model, **batch, **extra), rtol=1e-3, atol=2e-5
        )
    return ours


@pytest.mark.parametrize(("head", "family", "settings"), CASES, ids=[f"{f}-{h}" for h, f, _ in CASES])
def test_loss_and_gradients(head, family, settings):
    has_batch_norm = family in ("resnet", "segformer")
    with allowing_for(head):
        assert_same(tiny.model(head, family, **settings), tiny.batch(head), recompute=False if has_batch_norm else None)


@pytest.mark.parametrize(
    ("head", "family"), [("CausalLM", "llama"), ("QuestionAnswering", "bert"), ("SequenceClassification", "bert")]
)
def test_on_workers(head, family):
    model, batch = tiny.model(head, family), tiny.batch(head)
    with allowing_for(head):
        ours = assert_same(model, batch, devices=2, micro_batch_size=None)
    with allowing_for(head), torch.no_grad():
        torch.testing.assert_close(ours.eval()(**batch).loss, model.eval()(**batch).loss)


@pytest.mark.parametrize("labels", [torch.arange(7.0), torch.arange(21.0).view(7, 3) % 2], ids=["regression", "multi"])
def test_other_problem_types(labels):
    model = tiny.model("SequenceClassification", "bert", num_labels=labels[0].numel())
    assert_same(model, tiny.text() | {"labels": labels})


def test_tuples_shared_positions_and_no_trace():
    batch = tiny.batch("CausalLM") | {"position_ids": torch.arange(tiny.LENGTH)[None], "return_dict": False}
    stock = torch.nn.functional.cross_entropy
    ours = assert_same(tiny.model("CausalLM", "llama"), batch)
    assert torch.nn.functional.cross_entropy is stock
    for plain in copy.deepcopy(ours), pickle.loads(pickle.dumps(ours)), tr.unparallelize(ours):
        assert not {"forward", "generate"} & vars(plain).keys()


@pytest.mark.parametrize("method", ["lora", "prompt", "prefix"])
def test_inside_peft(method):
    import peft

    config = {
        "lora": peft.LoraConfig(task_type="CAUSAL_LM", r=2, init_lora_weights=False),
        "prompt": peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
        "prefix": peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
    }[method]
    model = peft.get_peft_model(tiny.model("CausalLM", "llama"), config)
    ours = assert_same(model, tiny.batch("CausalLM"))
    prompt = tiny.text() | {"max_new_tokens": 3}
    assert torch.equal(ours.eval().generate(**prompt), model.eval().generate(**prompt))


def predicted_tokens(labels, **_):
    return (labels[:, 1:] != -100).sum()


def test_the_users_mean_is_right_when_the_model_divides_by_the_batchs_count():
    assert_same(tiny.model("CausalLM", "llama"), tiny.batch("CausalLM"), combine={"loss": tr.Mean(predicted_tokens)})


def test_the_users_rules_win():
    model, batch = tiny.model("MaskedLM", "bert"), tiny.text(4) | {"labels": tiny.text(4)["input_ids"]}
    halves = sum(model(**{name: value[i : i + 2] for name, value in batch.items()}).loss for i in (0, 2))
    for rules in {"loss": "sum", "logits": None}, lambda output, labels, **_: {"loss": "sum", "logits": None}:
        output = tr.parallelize(model, 1, micro_batch_size=2, combine=rules, check=False)(**batch)
        torch.testing.assert_close(output.loss, halves)
        assert output.logits is None


@pytest.mark.parametrize(("head", "family"), [("CausalLM", "llama"), ("Seq2SeqLM", "t5")])
@pytest.mark.parametrize("settings", [{}, {"num_beams": 2}, {"do_sample": True}, {"use_cache": False}], ids=str)
def test_generate(head, family, settings):
    model = tiny.model(head, family).eval()
    tokens = []
    for candidate in model, tr.parallelize(copy.deepcopy(model), 2):
        torch.manual_seed(0)
        tokens.append(candidate.generate(**tiny.text(), max_new_tokens=4, **settings))
    assert torch.equal(*tokens)


def ending_early(head, family):
    """A model whose rows end after different numbers of tokens, and prompts that are padded on the left."""
    model = tiny.model(head, family, initializer_range=1.0).eval()
    prompts = {name: value.flip(1) for name, value in tiny.text().items()} | {"max_new_tokens": 6}
    model.generation_config.eos_token_id = model.generate(**prompts)[:2, -5].tolist()
    return model, prompts


@pytest.mark.parametrize(("head", "family"), [("CausalLM", "llama"), ("Seq2SeqLM", "t5")])
def test_generate_on_every_device(head, family):
    model, prompts = ending_early(head, family)
    mixing.count_rows(model)
    ours = tr.parallelize(copy.deepcopy(model), 2, micro_batch_size=2, methods=["generate"])
    for settings in {}, {"num_beams": 2, "num_return_sequences": 2}:
        found, rows = ours.generate(**prompts, **settings), mixing.last_rows()
        assert torch.equal(found, model.generate(**prompts, **settings)) and rows <= 2 * settings.get("num_beams", 1)
    assert model.generate(**{k: v[:2] for k, v in prompts.items() if k != "max_new_tokens"}).shape[1] < found.shape[1]
    samples = []
    for candidate in ours, ours, tr.parallelize(model, 1, micro_batch_size=2, methods="generate"):
        torch.manual_seed(len(samples) > 0)
        samples.append(candidate.generate(**prompts, do_sample=True, temperature=20.0))
    assert torch.equal(samples[1], samples[2]) and not torch.equal(samples[0], samples[1])


@pytest.mark.parametrize("reason", ["prefix_allowed_tokens_fn", "rotary"])
def test_generate_gets_the_whole_batch_if_a_row_depends_on_it(reason):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    model = tiny.model("CausalLM", "llama", rope_parameters=rope).eval()
    prompts = tiny.text() | ({"max_new_tokens": 27} if reason == "rotary" else {reason: lambda row, _: [row + 3]})
    ours = tr.parallelize(copy.deepcopy(model), 1, micro_batch_size=2, methods="generate")
    with pytest.warns(tr.TorchrelayWarning, match=f"one device.*{reason}"):
        assert torch.equal(ours.generate(**prompts), model.generate(**prompts))


@pytest.mark.parametrize("use_cache", [False, True], ids=["apart", "attending across"])
def test_a_padding_free_batch_is_cut_between_documents(use_cache):
    import transformers

    rows = [{"input_ids": row[row > 0]} for row in tiny.text()["input_ids"]]
    batch = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)(rows)
    mixing.count_rows(model := tiny.model("CausalLM", "llama", use_cache=use_cache), dim=1)
    with mixing.repairing() if use_cache else nullcontext():
        assert_same(model, batch, devices=2)(**batch)
    assert use_cache or mixing.last_rows() <= 10


def test_a_decoding_loop_gets_its_cache_or_an_error():
    model, ids = tiny.model("CausalLM", "llama").eval(), tiny.text()["input_ids"]
    expected = model(ids).logits[:, -1:]
    tr.parallelize(model, 1, micro_batch_size=2)
    cache = model(ids[:, :-1], use_cache=True).past_key_values
    torch.testing.assert_close(model(ids[:, -1:], past_key_values=cache).logits, expected)
    with pytest.raises(tr.UsageError, match="use_cache=True"):
        model(ids[:, -1:], past_key_values=model(ids[:, :-1]).past_key_values)


@pytest.mark.parametrize("build", mixing.BUILDERS)
def test_a_model_that_needs_the_whole_batch_needs_no_option(build):
    (expected, _), (alone, _) = mixing.results(build), mixing.results(build, 1, micro_batch_size=2)
    found, rows = mixing.results(build, 2, micro_batch_size=2)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)
    torch.testing.assert_close(found, alone, rtol=0, atol=0)
    assert rows <= 2


def test_images_that_are_not_one_a_row_without_micro_batches():
    found, rows = mixing.results(mixing.llava, 2)
    torch.testing.assert_close(found, mixing.results(mixing.llava)[0], rtol=1e-3, atol=1e-4)
    assert rows == 4


def test_accelerates_mixed_precision():
    import accelerate

    accelerate.state.AcceleratorState._reset_state(True)
    accelerator = accelerate.Accelerator(cpu=True, mixed_precision="bf16")
    model, x = torch.nn.Linear(4, 2), torch.randn(4, 4)
    ours, model = accelerator.prepare(tr.parallelize(copy.deepcopy(model), 2), model)
    for _ in range(3):
        assert torch.equal(ours(x), model(x))
    with pytest.raises(tr.UsageError, match=r"accelerator.prepare\(torchrelay.parallelize\(model\)\)"):
        tr.parallelize(model, 2)
    accelerate.state.AcceleratorState._reset_state(True)


def test_a_worker_imports_transformers_only_for_a_model_or_an_argument_of_its():
    import transformers

    class Head(torch.nn.Module):
        def forward(self, x, teacher=None):
            if teacher is None:
                return x * 0 + ("transformers" in sys.modules)
            return teacher(x, output_hidden_states=True).hidden_states[-1]

    teacher = transformers.GPT2Model(transformers.GPT2Config(n_embd=8, n_layer=1, n_head=2, use_cache=False)).eval()
    tr.shutdown()
    head, x = tr.parallelize(Head(), 2, split={"teacher": None}, check=False), torch.arange(4)[:, None]
    with torch.no_grad():
        assert head(x).flatten().tolist() == [1, 1, 0, 0]
        expected = Head()(x, teacher)  # The first call adds hooks to the teacher.
        torch.testing.assert_close(head(x, teacher), expected)
