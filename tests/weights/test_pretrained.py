"""Folders, loaded by the libraries that own them."""

import json
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import torchrelay as tr
from tests.formats.support import assert_refused, metadata_of, network, saved
from torchrelay.formats.folders.companions import COMPANION_FILES

pytestmark = pytest.mark.filterwarnings("ignore")
slow = pytest.mark.slow
TOKENS = torch.tensor([[1, 7, 2]])
SIZES = {"vocab_size": 8, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}


def transformer(kind, **options):
    import transformers

    torch.manual_seed(0)
    cls = getattr(transformers, kind)
    return cls(cls.config_class(**SIZES | options)).eval()


def assert_loads_as(folder, model):
    loaded, info = type(model).from_pretrained(folder, output_loading_info=True)
    assert not info["missing_keys"]
    torch.testing.assert_close(loaded(TOKENS)[0], model(TOKENS)[0])


def files_in(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


@slow
@pytest.mark.parametrize("key", [True, False, None])
def test_only_a_tie_that_from_pretrained_restores_is_stored_once(tmp_path, key):
    model = transformer("LlamaForCausalLM", tie_word_embeddings=True)
    model.model.layers[1].mlp = model.model.layers[0].mlp
    config = {name: value for name, value in model.config.to_dict().items() if name != "tie_word_embeddings"}
    (tmp_path / "config.json").write_text(json.dumps(config if key is None else config | {"tie_word_embeddings": key}))
    folder = tr.release(saved(model.state_dict(), tmp_path / "m.pt"), config_from=tmp_path).output
    assert_loads_as(folder, model)
    assert ("lm_head.weight" in load_file(folder / "model.safetensors")) == (not key)


@slow
@pytest.mark.parametrize(
    ("base", "kind"),
    [
        ("LlamaForCausalLM", "LlamaForCausalLM"),
        ("LlamaForCausalLM", "LlamaModel"),
        ("LlamaModel", "LlamaForSequenceClassification"),
        ("BertModel", "BertModel"),
        ("BertModel", "BertForMaskedLM"),
        ("BertForMaskedLM", "BertForSequenceClassification"),
    ],
)
def test_names_fit_the_config_or_are_refused(tmp_path, base, kind):
    transformer(base).save_pretrained(tmp_path / "base")
    model, options = transformer(kind), {"config_from": tmp_path / "base", "force": True}
    assert_loads_as(tr.release(saved(model.state_dict(), tmp_path / "m.pt"), **options).output, model)
    source = saved({f"net.{name}": tensor for name, tensor in model.state_dict().items()}, tmp_path / "m.pt")
    with pytest.raises(tr.MismatchError, match=r"strip_prefix='net\.'"):
        tr.release(source, **options)
    assert_loads_as(tr.release(source, strip_prefix="net.", **options).output, model)


@slow
@pytest.mark.parametrize("kind", ["BertModel", "BertForMaskedLM", "LlamaForCausalLM", "GPT2LMHeadModel"])
def test_a_prefix_is_found_with_a_config_alone(tmp_path, kind):
    (model := transformer(kind, tie_word_embeddings=True)).save_pretrained(base := tmp_path / "base")
    state = load_file((base / "model.safetensors").rename(tmp_path / "m.safetensors"))
    assert_loads_as(tr.release(tmp_path / "m.safetensors", config_from=base).output, model)
    with pytest.raises(tr.MismatchError, match=r"strip_prefix='model\.'"):
        tr.release(saved({f"model.{n}": t for n, t in state.items()}, tmp_path / "last.pt"), config_from=base)


@slow
def test_other_misfits(tmp_path):
    transformer("LlamaForCausalLM").save_pretrained(base := tmp_path / "base")
    assert "lacks 1 tensor" in str(tr.release(base, exclude="lm_head.*"))
    for state, cause in (
        (network().state_dict(), "No name fits"),
        (transformer("LlamaForCausalLM", vocab_size=9).state_dict(), r"is float32\[9, 32\].*\[8, 32\]"),
    ):
        with pytest.raises(tr.MismatchError, match=cause):
            tr.release(saved(state, tmp_path / "m.pt"), config_from=base)


@slow
def test_every_file_that_a_tokenizer_of_transformers_names_is_copied():
    import transformers

    sources = (Path(transformers.__file__).parent / "models").glob("*/tokenization_*.py")
    tables = [
        table for path in sources for table in re.findall(r"VOCAB_FILES_NAMES = \{(.*?)\}", path.read_text(), re.S)
    ]
    names = {name for table in tables for name in re.findall(r':\s*"([^"]+)"', table)}
    assert len(names) > 20 and [name for name in names if not COMPANION_FILES.fullmatch(name)] == []


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_each_file_is_copied_or_reported(tmp_path, encoding):
    folder = tr.release(saved(network().state_dict(), tmp_path / "m.pt"), tmp_path / "model").output
    needed = [
        "LICENSE",
        "README.md",
        "additional_chat_templates/tool_use.jinja",
        "audio_tokenizer_config.json",
        "config.json",
        "mine.py",
    ]
    rest = [".gitattributes", "license_plates.txt", "runs/a/events"]
    for name in (*needed, *rest):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("{}", encoding)
    (folder / "tokenizer_config.json").write_text('{"auto_map": {"AutoTokenizer": ["mine.Mine", null]}}', encoding)
    for _ in range(2):
        report = tr.release(folder, force=True)
        assert files_in(report.output) == [*needed, "model.safetensors", "tokenizer_config.json"]
        assert sorted(report.dropped) == [".gitattributes", "license_plates.txt", "runs/"]


def test_a_config_from_the_local_cache(tmp_path, monkeypatch):
    monkeypatch.delenv("HF_HUB_CACHE", raising=False)
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    model = tmp_path / "hub" / "models--org--tiny-1.5b"
    for name, text in {"refs/main": "new\n", "snapshots/old/config.json": "{}", "blobs/1": '{"a": 1}'}.items():
        (model / name).parent.mkdir(parents=True)
        (model / name).write_text(text)
    (model / "snapshots/new").mkdir()
    (model / "snapshots/new/config.json").symlink_to("../../blobs/1")
    source = saved(network().state_dict(), tmp_path / "m.pt")
    config = tr.release(source, config_from="org/tiny-1.5b").output / "config.json"
    assert config.read_text() == '{"a": 1}' and not config.is_symlink()
    assert_refused(source, "cache at .* has no", config_from="org/absent")


@slow
def test_sentence_transformers(tmp_path):
    from sentence_transformers import SentenceTransformer, models
    from transformers import BertTokenizerFast

    transformer("BertModel").save_pretrained(base := tmp_path / "base")
    (base / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\na\nb\nc\n")
    BertTokenizerFast.from_pretrained(base).save_pretrained(base)
    layers = [models.Transformer(str(base)), models.Pooling(32, "cls"), models.Dense(32, 4), models.Normalize()]
    (model := SentenceTransformer(modules=layers, device="cpu")).save(str(tmp_path / "st"), create_model_card=False)
    for options in ({}, {"max_shard_size": 100}):
        report = tr.release(tmp_path / "st", force=True, **options)
        assert not report.dropped and tr.diff(tmp_path / "st", report.output).ok
        assert (SentenceTransformer(str(report.output), device="cpu").encode("a b") == model.encode("a b")).all()


def unet():
    from diffusers import UNet2DConditionModel

    torch.manual_seed(0)
    blocks = {"down_block_types": ("CrossAttnDownBlock2D",), "up_block_types": ("CrossAttnUpBlock2D",)}
    sizes = {"block_out_channels": (8,), "norm_num_groups": 4, "cross_attention_dim": 8, "attention_head_dim": 2}
    return UNet2DConditionModel(sample_size=8, layers_per_block=1, **blocks, **sizes)


@slow
def test_a_diffusers_pipeline(tmp_path):
    from diffusers import DDPMPipeline, DDPMScheduler, DiffusionPipeline

    DDPMPipeline(model := unet(), DDPMScheduler(10)).save_pretrained(source := tmp_path / "pipe")
    (source / "unet" / "diffusion_pytorch_model.onnx").write_text("another form")
    report = tr.release(source, dtype="float16", max_shard_size="20kB")
    assert list(report.dropped) == ["unet/diffusion_pytorch_model.onnx"]
    pipeline = DiffusionPipeline.from_pretrained(report.output, torch_dtype=torch.float16)
    assert pipeline.scheduler.config.num_train_timesteps == 10 and report.dtypes.keys() == {"float16"}
    torch.testing.assert_close(pipeline.unet.state_dict(), unet().half().state_dict(), rtol=0, atol=0)
    assert tr.diff(source, report.output, atol=1e-3).ok and tr.inspect(source, check=True).ok
    alone = type(model).from_pretrained(tr.release(source, tmp_path / "unet", select="unet").output)
    torch.testing.assert_close(alone.state_dict(), model.state_dict(), rtol=0, atol=0)
    with pytest.raises(tr.MismatchError, match="lists the component 'unet'"):
        tr.release(source, tmp_path / "out", rename={"unet.*": "net.*"})


@slow
def test_a_diffusers_lora_keeps_its_alpha(tmp_path):
    from peft import LoraConfig

    model, fresh = unet(), unet()
    model.add_adapter(LoraConfig(r=2, lora_alpha=16, target_modules=["to_q"], init_lora_weights=False))
    model.save_lora_adapter(tmp_path / "lora")
    tr.release(tmp_path / "lora", tmp_path / "out.safetensors")
    fresh.load_lora_adapter(str(tmp_path), weight_name="out.safetensors", prefix=None, use_safetensors=True)
    assert {scale for layer in fresh.modules() if hasattr(layer, "lora_A") for scale in layer.scaling.values()} == {8}


@slow
def test_torchao_keeps_its_layouts(tmp_path):
    from torchao.quantization import Int8WeightOnlyConfig
    from transformers import LlamaForCausalLM, TorchAoConfig

    transformer("LlamaForCausalLM").save_pretrained(tmp_path / "base")
    options = {"quantization_config": TorchAoConfig(Int8WeightOnlyConfig(version=2)), "dtype": torch.bfloat16}
    model = LlamaForCausalLM.from_pretrained(tmp_path / "base", device_map="cpu", **options)
    model.save_pretrained(source := tmp_path / "ao", max_shard_size="8KB")
    loaded = LlamaForCausalLM.from_pretrained(tr.release(source).output, device_map="cpu")
    assert torch.equal(loaded(TOKENS).logits, model(TOKENS).logits)
    assert_refused(source, "torchao's metadata", strip_prefix="model")
    names = metadata_of(tr.release(source, tmp_path / "m.safetensors", exclude="*.mlp.*").output)["tensor_names"]
    assert "q_proj" in names and "mlp" not in names


@slow
def test_a_sound_release_is_not_said_to_lack_tensors(tmp_path):
    """ViT is renamed as it loads, and a classifier has no use for the head of the model that it started from."""
    for base, kind in (("ViTModel", "ViTModel"), ("BertForPreTraining", "BertForSequenceClassification")):
        transformer(base).save_pretrained(tmp_path / base)
        source = saved(state := transformer(kind).state_dict(), tmp_path / "m.pt")
        assert "lacks" not in str(tr.release(source, config_from=tmp_path / base, force=True))
        del state[next(name for name in state if name.endswith("pooler.dense.bias"))]
        assert "lacks 1 tensor" in str(tr.release(saved(state, source), config_from=tmp_path / base, force=True))


def test_a_huge_config_is_refused_unread(tmp_path):
    folder = tr.release(saved(network().state_dict(), tmp_path / "m.pt"), tmp_path / "model").output
    (folder / "mine.py").touch()
    with open(folder / "config.json", "wb") as file:
        file.truncate(10**11)
    with pytest.raises(tr.TorchrelayError, match="past the limit"):
        tr.release(folder)
