"""`merge_into`, against PEFT's `merge_and_unload` and against the outputs of the model with its adapter."""

import copy
import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import torchrelay as tr
from tests.formats.support import assert_refused, command, saved, with_aliases
from torchrelay.weights.edits import computed

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
TOKENS = torch.tensor([[1, 7, 12, 3]])


def llama(kind="LlamaForCausalLM", **options):
    import transformers

    torch.manual_seed(0)
    sizes = {"vocab_size": 20, "hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 2}
    return getattr(transformers, kind)(
        transformers.LlamaConfig(**sizes, num_attention_heads=2, pad_token_id=0, **options)
    )


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    return GPT2LMHeadModel(GPT2Config(vocab_size=20, n_positions=8, n_embd=8, n_layer=2, n_head=2))


def trained(base, **options):
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(base, LoraConfig(**{"r": 2, "lora_alpha": 5, **options})).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += torch.randn_like(parameter) / 5
    return model


def merged_model(source, folder, kind, **options):
    report = tr.release(source, folder / "merged", merge_into=folder / "base", force=True, **options)
    model, info = kind.from_pretrained(report.output, output_loading_info=True)
    assert not any(info.values())
    return model


CASES = {
    "plain": (llama, {"target_modules": "all-linear"}),
    "rank-stabilised": (llama, {"target_modules": ["q_proj"], "use_rslora": True}),
    "patterns": (
        llama,
        {
            "target_modules": ["q_proj", "up_proj"],
            "rank_pattern": {"layers.1.*up_proj": 3},
            "alpha_pattern": {"^model.layers.0.self_attn.q_proj": 1, "q_proj": 9},
        },
    ),
    "DoRA": (llama, {"target_modules": ["q_proj", "down_proj", "embed_tokens"], "use_dora": True}),
    "embedding and head": (llama, {"target_modules": ["embed_tokens", "lm_head"]}),
    "saved modules": (llama, {"target_modules": ["v_proj"], "modules_to_save": ["lm_head", "norm"]}),
    "trained biases": (lambda: llama(attention_bias=True), {"target_modules": ["v_proj"], "bias": "all"}),
    "bias in B": (lambda: llama(attention_bias=True), {"target_modules": ["v_proj"], "lora_bias": True}),
    "transposed": (gpt2, {"target_modules": ["c_attn", "c_proj"]}),
    "transposed DoRA": (gpt2, {"target_modules": ["c_attn", "c_proj"], "use_dora": True, "fan_in_fan_out": True}),
    "a copy of a tied head": (gpt2, {"target_modules": ["c_proj"], "modules_to_save": ["lm_head"]}),
    "a copy of a tied embedding": (gpt2, {"target_modules": ["c_proj"], "modules_to_save": ["wte"]}),
    "copies kept tied": (
        lambda: llama(tie_word_embeddings=True),
        {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_matches_peft(tmp_path, case, monkeypatch):
    monkeypatch.setattr(computed, "_STEP", 20)
    make, options = CASES[case]
    (base := make()).save_pretrained(tmp_path / "base", max_shard_size=1000)
    model = trained(base, **options)
    model.save_pretrained(tmp_path / "adapter")
    whole = saved({"model": model.state_dict(), "step": 3}, tmp_path / "whole.pt")
    logits, expected = model(TOKENS).logits, copy.deepcopy(model).merge_and_unload().state_dict()
    for source, config_from in ((tmp_path / "adapter", None), (whole, tmp_path / "adapter")):
        found = merged_model(source, tmp_path, type(base), config_from=config_from)
        torch.testing.assert_close(found.state_dict(), expected)
        torch.testing.assert_close(found(TOKENS).logits, logits)


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["embed_tokens"]},
        {"target_modules": ["lm_head"]},
        {"target_modules": ["embed_tokens", "lm_head"]},
        {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    ],
)
def test_a_tied_embedding_gives_the_trained_outputs(tmp_path, options):
    """PEFT's own merge changes both names of the tie, and so the outputs."""
    (base := llama(tie_word_embeddings=True)).save_pretrained(tmp_path / "base")
    (model := trained(base, **options)).save_pretrained(tmp_path / "adapter")
    torch.testing.assert_close(
        merged_model(tmp_path / "adapter", tmp_path, type(base))(TOKENS).logits, model(TOKENS).logits
    )


@pytest.mark.parametrize("tied", [False, True])
def test_a_larger_vocabulary_and_its_tokenizer(tmp_path, tied):
    (base := llama(tie_word_embeddings=tied)).save_pretrained(tmp_path / "base")
    base.resize_token_embeddings(23, mean_resizing=False)
    (model := trained(base, target_modules=["q_proj"])).save_pretrained(
        tmp_path / "adapter", save_embedding_layers=True
    )
    for name in ("base", "adapter"):
        (tmp_path / name / "tokenizer.json").write_text(name)
    torch.testing.assert_close(
        merged_model(tmp_path / "adapter", tmp_path, type(base))(TOKENS).logits, model(TOKENS).logits
    )
    assert (tmp_path / "merged" / "tokenizer.json").read_text() == "adapter"
    assert not (tmp_path / "merged" / "adapter_config.json").exists()


def test_a_base_that_was_saved_without_the_head(tmp_path):
    (base := llama("LlamaForSequenceClassification")).model.save_pretrained(tmp_path / "base")
    (model := trained(base, target_modules=["q_proj"], task_type="SEQ_CLS")).save_pretrained(tmp_path / "adapter")
    torch.testing.assert_close(
        merged_model(tmp_path / "adapter", tmp_path, type(base))(TOKENS).logits, model(TOKENS).logits
    )


def test_a_bfloat16_base_rounds_as_peft_does(tmp_path):
    (base := llama().bfloat16()).save_pretrained(tmp_path / "base")
    (model := trained(base, target_modules="all-linear")).save_pretrained(tmp_path / "adapter")
    assert command("release", tmp_path / "adapter", "--merge-into", tmp_path / "base").exit_code == 0
    found = load_file(tmp_path / "adapter_release" / "model.safetensors")
    torch.testing.assert_close(found, model.merge_and_unload().state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("dora", [False, True])
def test_convolutions(tmp_path, dora, monkeypatch):
    monkeypatch.setattr(computed, "_STEP", 7)
    torch.manual_seed(0)
    base = nn.Sequential(nn.Conv1d(3, 4, 3), nn.Conv2d(3, 4, (3, 2)), nn.Conv2d(4, 4, 1), nn.Conv3d(2, 3, 2))
    saved(base.state_dict(), tmp_path / "base.pt")
    (model := trained(base, target_modules=list("0123"), use_dora=dora)).save_pretrained(tmp_path / "adapter")
    output = tr.release(tmp_path / "adapter", merge_into=tmp_path / "base.pt").output
    torch.testing.assert_close(load_file(output), model.merge_and_unload().state_dict())


def test_the_mean_of_merged_adapters(tmp_path):
    llama().save_pretrained(tmp_path / "base")
    states = []
    for alpha in (1, 9):
        (model := trained(llama(), target_modules=["q_proj"], lora_alpha=alpha)).save_pretrained(tmp_path / str(alpha))
        states.append(model.merge_and_unload().state_dict())
    report = tr.average([tmp_path / "1", tmp_path / "9"], tmp_path / "m.safetensors", merge_into=tmp_path / "base")
    torch.testing.assert_close(with_aliases(report.output), {n: (t + states[1][n]) / 2 for n, t in states[0].items()})


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"peft_type": "IA3"}, "of type 'IA3'"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa"),
        ({"layer_replication": [[0, 1]]}, "sets 'layer_replication'"),
        ({"target_parameters": ["experts.w"]}, "sets 'target_parameters'"),
        ({"next_years_option": True}, "sets 'next_years_option'"),
        ({"r": 4}, "has rank 2"),
        ({"use_dora": True}, "what its config calls for"),
        ({"alpha_pattern": {"(": 1}}, "malformed"),
    ],
)
def test_adapters_that_are_refused(tmp_path, change, cause):
    (base := llama()).save_pretrained(tmp_path / "base")
    trained(base, target_modules=["q_proj"]).save_pretrained(tmp_path / "adapter")
    config = tmp_path / "adapter" / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    assert_refused(tmp_path / "adapter", cause, merge_into=tmp_path / "base")


def test_the_wrong_base_or_source(tmp_path):
    (base := llama()).save_pretrained(tmp_path / "base")
    (model := trained(base, target_modules=["q_proj"])).save_pretrained(adapter := tmp_path / "adapter")
    gpt2().save_pretrained(tmp_path / "other")
    assert_refused(adapter, "q_proj.weight', which .* lacks", merge_into=tmp_path / "other")
    save_file(
        load_file(tmp_path / "base" / "model.safetensors")
        | {"model.layers.1.self_attn.q_proj.weight": torch.ones(8, 9)},
        tmp_path / "wide",
    )
    assert_refused(adapter, "does not fit", merge_into=tmp_path / "wide")
    (tmp_path / "run").mkdir()
    whole = saved(model.state_dict(), tmp_path / "run" / "whole.pt")
    assert_refused(whole, "no adapter_config.json.*config_from=", merge_into=tmp_path / "base")
    for source, config_from in ((whole, "base"), (adapter, "base"), (whole, "adapter")):
        with pytest.raises(tr.MismatchError, match=r"LoRA.*merge_into"):
            tr.release(source, tmp_path / "out", config_from=tmp_path / config_from)
    model.add_adapter("second", model.peft_config["default"])
    assert_refused(
        saved(model.state_dict(), whole), "several adapters", merge_into=tmp_path / "base", config_from=adapter
    )
