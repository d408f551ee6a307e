"""`merge_into`, against PEFT's `merge_and_unload` and against the outputs of the model with its adapter."""

import contextlib
import copy
import itertools
import json
import re
import shutil
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from torch import nn

import torchrelay as tr
from tests.formats.support import assert_refused, command, saved, with_aliases
from torchrelay.weights.edits import computed
from torchrelay.weights.loader import asking
from torchrelay.weights.lora.adapter import _Patterns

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
        ({"trainable_token_indices": [1]}, "sets 'trainable_token_indices'"),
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


def test_in_its_own_process_transformers_is_asked_or_said_to_be_needed(tmp_path, monkeypatch):
    from transformers import LlamaForSequenceClassification

    llama().save_pretrained(base := tmp_path / "base")
    model = trained(LlamaForSequenceClassification.from_pretrained(base, num_labels=3), task_type="SEQ_CLS")
    model.save_pretrained(adapter := tmp_path / "adapter")
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "transformers", None)
        assert_refused(adapter, "trained as 'SEQ_CLS'.*'transformers' is not installed", merge_into=base)
    with monkeypatch.context() as patch:
        patch.setattr(asking, "_SECONDS", 0.01)
        assert_refused(adapter, "past the limit of 0.01 seconds", merge_into=base)
    (base / "transformers.py").write_text("raise SystemExit('code from a checkpoint')")
    monkeypatch.chdir(base)
    found = merged_model(adapter, tmp_path, LlamaForSequenceClassification)
    torch.testing.assert_close(found(TOKENS).logits, model(TOKENS).logits)
    assert found.config.architectures == ["LlamaForSequenceClassification"]


def test_the_config_beside_the_adapter_names_the_labels(tmp_path):
    llama().save_pretrained(tmp_path / "base")
    labels = {0: "no", 1: "maybe", 2: "yes"}
    kind = type(llama("LlamaForSequenceClassification"))
    model = trained(kind.from_pretrained(tmp_path / "base", id2label=labels), task_type="SEQ_CLS")
    model.save_pretrained(tmp_path / "adapter")
    config = model.config.to_dict() | {"dtype": "float16", "quantization_config": {"load_in_4bit": True}}
    (tmp_path / "adapter" / "config.json").write_text(json.dumps(config))
    found = merged_model(tmp_path / "adapter", tmp_path, kind)
    assert (found.config.id2label, found.dtype) == (labels, torch.float32)
    (tmp_path / "adapter" / "config.json").write_text(json.dumps(config | {"vocab_size": 25}))
    assert_refused(tmp_path / "adapter", "need 'model.embed_tokens.weight'.*25", merge_into=tmp_path / "base")


def test_a_model_with_its_own_code_is_not_guessed_at(tmp_path):
    (base := llama()).save_pretrained(tmp_path / "base")
    trained(base, target_modules=["q_proj"]).save_pretrained(adapter := tmp_path / "adapter")
    config = {"model_type": "mine", "architectures": ["LlamaForCausalLM"], "auto_map": {"AutoModel": "mine.Mine"}}
    (tmp_path / "base" / "config.json").write_text(json.dumps(config))
    assert tr.release(adapter, merge_into=tmp_path / "base").tensors == 21
    saved({"base_model.model.projector.weight": torch.ones(3, 3)}, adapter / "non_lora_trainables.bin")
    assert_refused(adapter, "'projector.weight'.*code of its own", merge_into=tmp_path / "base")


def test_the_files_beside_an_adapter(tmp_path):
    (base := llama()).save_pretrained(tmp_path / "base")
    (model := trained(base, target_modules=["q_proj"])).save_pretrained(adapter := tmp_path / "adapter")
    norm = model.get_parameter(name := "base_model.model.model.norm.weight").data.add_(torch.randn(8))
    saved({"logits": torch.ones(3, 3)}, adapter / "model.pt")
    saved(
        model.state_dict() | {name: norm + 1, next(n for n in model.state_dict() if "lora" in n): norm},
        adapter / "earlier.pt",
    )
    (adapter / "results.pkl").write_bytes(b"not a checkpoint")
    for file, state in (("non_lora_trainables.bin", {name: norm}), ("pytorch_model.bin", model.state_dict())):
        saved(state, adapter / file)
        torch.testing.assert_close(merged_model(adapter, tmp_path, type(base))(TOKENS).logits, model(TOKENS).logits)
        dropped = tr.release(adapter, merge_into=tmp_path / "base", force=True).dropped
        assert file not in dropped and "model.pt" in dropped
        (adapter / file).rename(tmp_path / file)
    shutil.copy(tmp_path / "non_lora_trainables.bin", adapter)
    assert name in load_file(tr.release(adapter, tmp_path / "alone/").output / "adapter_model.safetensors")
    saved({"v_head.summary.weight": torch.ones(1, 8)}, adapter / "value_head.bin")
    assert_refused(adapter, "value_head.bin lies beside.*name .*adapter_model", merge_into=tmp_path / "base")
    found = merged_model(adapter / "adapter_model.safetensors", tmp_path, type(base))
    torch.testing.assert_close(found(TOKENS).logits, model(TOKENS).logits)


def test_an_adapter_in_the_folder_of_its_base(tmp_path):
    (base := llama()).save_pretrained(tmp_path / "base")
    (model := trained(base, target_modules=["q_proj"])).save_pretrained(tmp_path / "base")
    found = merged_model(tmp_path / "base", tmp_path, type(base))
    torch.testing.assert_close(found(TOKENS).logits, model(TOKENS).logits)
    model.save_pretrained(tmp_path / "other")
    with pytest.raises(tr.MismatchError, match="an adapter of its own"):
        merged_model(tmp_path / "other", tmp_path, type(base))


@pytest.mark.parametrize("count", [1, 2])
def test_an_update_that_rounding_would_lose(tmp_path, count):
    (base := llama().bfloat16()).save_pretrained(tmp_path / "base")
    before = {name: tensor.double() for name, tensor in base.state_dict().items()}
    model = trained(base, target_modules=["q_proj"], lora_alpha=0.001)
    model.save_pretrained(tmp_path / "adapter")
    name = "model.layers.0.self_attn.q_proj"
    update = model.base_model.model.get_submodule(name).get_delta_weight("default").double()
    words = ["release" if count == 1 else "average", *[tmp_path / "adapter"] * count, "--merge-into", tmp_path / "base"]
    words += ["-o", output := tmp_path / "out.safetensors", "--force"]
    assert re.search("would lose .*--dtype float32.*--dtype bfloat16", command(*words).stderr) and not output.exists()
    assert command(*words, "--dtype", "bfloat16").exit_code == command(*words, "--dtype", "float32").exit_code == 0
    assert (load_file(output)[f"{name}.weight"] - before[f"{name}.weight"] - update).norm() < 1e-3 * update.norm()


def test_the_adapters_tokenizer_replaces_the_bases_as_a_whole(tmp_path):
    from tokenizers import Tokenizer, models
    from transformers import AutoTokenizer, GenerationConfig, PreTrainedTokenizerFast

    (base := llama()).save_pretrained(tmp_path / "base")
    trained(base, target_modules=["q_proj"]).save_pretrained(tmp_path / "adapter")
    words = Tokenizer(models.WordLevel({"<unk>": 0, "a": 1, "</s>": 2, "<end>": 3}, unk_token="<unk>"))
    templates = {"default": "the base's", "tools": "also the base's"}
    PreTrainedTokenizerFast(tokenizer_object=words, chat_template=templates).save_pretrained(tmp_path / "base")
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>").save_pretrained(tmp_path / "adapter")
    settings = tmp_path / "adapter" / "tokenizer_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"chat_template": "trained"}))
    texts = {"base/special_tokens_map.json": '{"eos_token": "</s>"}', "base/LICENSE": "A", "adapter/LICENSE": "B"}
    texts |= {"base/README.md": "The base", "base/chat_template.json": "{}", "merged/special_tokens_map.json": "{}"}
    (tmp_path / "merged").mkdir()
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
    report = tr.release(tmp_path / "adapter", tmp_path / "merged", merge_into=tmp_path / "base", force=True)
    found, files = AutoTokenizer.from_pretrained(report.output), {path.name: path for path in report.output.iterdir()}
    assert (found.eos_token, found.chat_template) == ("<end>", "trained")
    assert {
        "special_tokens_map.json",
        "chat_template.json",
    } <= report.dropped.keys() and not files.keys() & report.dropped
    assert [files[name].read_text() for name in ("LICENSE", "LICENSE-2")] == ["A", "B"]
    assert files["README.md"].read_text() == (tmp_path / "adapter" / "README.md").read_text()
    assert GenerationConfig.from_pretrained(report.output).eos_token_id == [found.eos_token_id, 2]
    (tmp_path / "base" / "generation_config.json").unlink()
    output = tr.release(tmp_path / "adapter", tmp_path / "second", merge_into=tmp_path / "base").output
    assert type(base).from_pretrained(output).generation_config.eos_token_id == 3
    (tmp_path / "adapter" / "tokenizer.json").unlink()
    with pytest.raises(tr.MismatchError, match="may not stop at it"):
        tr.release(tmp_path / "adapter", tmp_path / "third", merge_into=tmp_path / "base")
    (tmp_path / "adapter" / "vocab.json").write_text('{"<end>": 5}')
    output = tr.release(tmp_path / "adapter", tmp_path / "third", merge_into=tmp_path / "base").output
    assert json.loads((output / "config.json").read_text())["eos_token_id"] == 5


def test_sentence_transformers_keeps_the_adapters_modules(tmp_path):
    from peft import LoraConfig
    from sentence_transformers import SentenceTransformer, models
    from transformers import BertConfig, BertModel, BertTokenizerFast

    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 1, "num_attention_heads": 2}
    BertModel(BertConfig(vocab_size=7, **sizes)).save_pretrained(base := tmp_path / "base")
    (base / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\na\nb\n")
    BertTokenizerFast.from_pretrained(base).save_pretrained(base)
    layers = [models.Transformer(str(base)), models.Pooling(8, "mean"), models.Dense(8, 5), models.Normalize()]
    SentenceTransformer(modules=layers, device="cpu").save(str(tmp_path / "st"), create_model_card=False)
    model = SentenceTransformer(modules=[layers[0], models.Pooling(8, "cls"), models.Dense(8, 3)], device="cpu")
    model.add_adapter(LoraConfig(r=2, target_modules=["value"], init_lora_weights=False))
    model.save(str(tmp_path / "adapter"), create_model_card=False)
    for folder in (base, tmp_path / "st"):
        output = tr.release(tmp_path / "adapter", merge_into=folder, force=True).output
        torch.testing.assert_close(SentenceTransformer(str(output), device="cpu").encode("a b"), model.encode("a b"))


def test_the_mean_of_adapters_alone(tmp_path):
    from peft import PeftModel

    llama(attention_bias=True).save_pretrained(tmp_path / "base")
    recipes = [
        {"target_modules": ["q_proj", "embed_tokens"], "use_rslora": True},
        {"target_modules": ["q_proj", "v_proj", "embed_tokens"], "r": 3, "alpha_pattern": {"layers.1.*": 1}},
        {"target_modules": ["q_proj"], "lora_bias": True, "lora_alpha": 1},
        {"target_modules": ["q_proj"], "lora_bias": True},
        {"target_modules": ["q_proj"], "use_dora": True},
    ]
    states = []
    for index, options in enumerate(recipes):
        model = trained(llama(attention_bias=True), modules_to_save=["norm"], **options)
        model.save_pretrained(tmp_path / str(index))
        states.append(model.merge_and_unload().state_dict())
    for first in (0, 2):
        sources = [tmp_path / str(first), tmp_path / str(first + 1)]
        expected = {name: (3 * t + states[first + 1][name]) / 4 for name, t in states[first].items()}
        folder = tr.average(sources, weight=[3, 1]).output
        found = PeftModel.from_pretrained(llama(attention_bias=True), folder).merge_and_unload()
        torch.testing.assert_close(found.state_dict(), expected)
        file = tr.average(sources, sources[0] / "mean.safetensors", weight=[3, 1]).output
        torch.testing.assert_close(merged_model(file, tmp_path, type(found)).state_dict(), expected)
    whole = saved(trained(llama(), target_modules=["q_proj"]).state_dict(), tmp_path / "whole.pt")
    for source, cause in ((tmp_path / "4", "sets use_dora"), (whole, "whole PEFT model")):
        with pytest.raises(tr.FormatError, match=f"{cause}.*merge_into"):
            tr.average([source, source])


def test_the_lora_files_of_a_diffusers_pipeline(tmp_path):
    from diffusers import AutoencoderKL, DDIMScheduler, StableDiffusionPipeline
    from diffusers.utils import convert_state_dict_to_diffusers
    from peft import LoraConfig, get_peft_model_state_dict
    from transformers import CLIPTextConfig, CLIPTextModel

    from tests.weights.test_pretrained import unet

    def pipeline():
        sizes = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 1, "num_attention_heads": 2}
        parts = {"unet": unet(), "text_encoder": CLIPTextModel(CLIPTextConfig(vocab_size=9, **sizes))}
        parts |= {"vae": AutoencoderKL(block_out_channels=(4,), norm_num_groups=2), "scheduler": DDIMScheduler()}
        return StableDiffusionPipeline(**parts, tokenizer=None, safety_checker=None, feature_extractor=None)

    def assert_merges(source, expected):
        output = tr.release(source, tmp_path / "out", merge_into=tmp_path / "base", force=True).output
        found = StableDiffusionPipeline.from_pretrained(output, tokenizer=None)
        for name in ("unet", "text_encoder"):
            torch.testing.assert_close(getattr(found, name).state_dict(), expected[name])

    pipeline().save_pretrained(tmp_path / "base")
    layers, configs, trainee, fused = {}, {}, pipeline(), []
    for name, targets in {"unet": ["to_q", "to_out.0", "conv1"], "text_encoder": ["q_proj"]}.items():
        config = LoraConfig(r=2, lora_alpha=6, target_modules=targets, init_lora_weights=False)
        getattr(trainee, name).add_adapter(config)
        layers[f"{name}_lora_layers"] = get_peft_model_state_dict(getattr(trainee, name))
        configs[f"{name}_lora_adapter_metadata"] = config.to_dict()
    StableDiffusionPipeline.save_lora_weights(tmp_path / "new", **layers, **configs)
    older = {key: convert_state_dict_to_diffusers(state) for key, state in layers.items()}  # as the examples save them
    StableDiffusionPipeline.save_lora_weights(tmp_path / "old", **older)
    for source in ("new", "old", "mean"):
        if source == "mean":
            tr.average([tmp_path / "new", tmp_path / "old"], tmp_path / "mean")
        (loaded := pipeline()).load_lora_weights(tmp_path / source, weight_name="pytorch_lora_weights.safetensors")
        loaded.fuse_lora()
        loaded.unload_lora_weights()
        fused.append({name: getattr(loaded, name).state_dict() for name in ("unet", "text_encoder")})
        assert_merges(tmp_path / source, fused[-1])
    torch.testing.assert_close(
        fused[2]["unet"], {n: (t + fused[1]["unet"][n]) / 2 for n, t in fused[0]["unet"].items()}
    )
    assert_refused(
        tmp_path / "new",
        "components 'unet' and 'text_encoder'|'text_encoder' and 'unet'",
        merge_into=tmp_path / "base" / "unet",
    )
    alone = tr.release(tmp_path / "new", tmp_path / "unet.pt", merge_into=tmp_path / "base" / "unet", select="unet")
    torch.testing.assert_close(torch.load(alone.output), fused[0]["unet"])
    save_file({"lora_unet_mid_to_q.lora_down.weight": torch.ones(2, 8)}, tmp_path / "other.safetensors")
    assert_refused(tmp_path / "other.safetensors", "kohya's format", merge_into=tmp_path / "base")


@given(st.lists(st.lists(st.sampled_from([*"ab1.^$|?", ".*", r"\.", r"\d", "[ab]", r"\\"]), max_size=5).map("".join)))
def test_patterns_match_as_peft_matches_them(patterns):
    from peft.utils.other import get_pattern_key

    table = {pattern: pattern for pattern in patterns if _compiles(pattern)}
    index = _Patterns(table)
    for length in range(1, 5):
        for module in map("".join, itertools.product("ab1.", repeat=length)):
            assert index.get(module, module) == get_pattern_key(table, module)


def _compiles(pattern):
    with contextlib.suppress(re.error):
        return re.compile(f"({pattern})")


def test_patterns_that_name_every_layer_are_not_all_tried():
    modules = [f"model.layers.{index}.q_proj" for index in range(2000)]
    index = _Patterns({module: number for number, module in enumerate(modules)})
    assert index.get(modules[-1], None) == 1999 and index._compiled.cache_info().currsize == 1
