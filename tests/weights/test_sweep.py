"""Every family with every recipe gives the trained model's outputs through `from_pretrained`, or a true refusal."""

import pytest
import torch
from safetensors.torch import load_file

import torchrelay as tr
from torchrelay.weights.edits import computed
from torchrelay.weights.loader.pairing import pair

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
REFUSED = {
    ("bert", "new head"): "'bert.pooler.dense.weight'.*were not saved",
    ("bart", "new head"): "'classification_head.dense.weight'.*were not saved",
    ("nomic-bert", "DoRA"): "more than plain LoRA.*converts as it loads",
}
# These must merge with no question to transformers, which takes seconds and more memory than the merge.
EVIDENT = {
    "llama": ("all-linear", "DoRA", "adapted ends", "new tokens, saved"),
    "qwen2, tied": ("all-linear", "new tokens", "new tokens, saved"),
    **dict.fromkeys(("gpt2", "gpt-neox", "bert", "t5", "clip", "llava", "qwen2-vl", "gemma3"), ("all-linear",)),
}


@pytest.mark.parametrize("part", range(3))
def test_the_sweep(tmp_path, part, questions, subtests):
    from tests.weights import families

    assert len(families.FAMILIES) >= 20
    for family in list(families.FAMILIES)[part::3]:
        families.save_base(family, base := tmp_path / family)
        for recipe in (name for name, (suits, _) in families.RECIPES.items() if suits(family)):
            with subtests.test(family=family, recipe=recipe):
                model = families.train(family, recipe, base, adapter := tmp_path / f"{family}, {recipe}")
                questions.clear()
                if cause := REFUSED.get((family, recipe)):
                    with pytest.raises(tr.TorchrelayError, match=cause):
                        tr.release(adapter, merge_into=base)
                    continue
                assert_is_trained(tr.release(adapter, merge_into=base).output, model, family)
                assert not (questions and recipe in EVIDENT.get(family, ()))


def assert_is_trained(folder, model, family):
    from tests.weights.families import outputs

    merged, info = type(model.get_base_model()).from_pretrained(folder, output_loading_info=True)
    assert not any(info.values()) and merged.config.architectures == [type(merged).__name__]
    torch.testing.assert_close(outputs(merged, family), outputs(model, family), atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("family", ["mixtral", "qwen3-moe", "nomic-bert", "vit"])
def test_converted_layers_in_small_steps_and_from_a_whole_model(tmp_path, family, monkeypatch):
    from tests.weights import families

    families.save_base(family, base := tmp_path / "base")
    model = families.train(family, "all-linear", base, tmp_path / "adapter")
    torch.save(model.state_dict(), tmp_path / "adapter" / "whole.pt")
    monkeypatch.setattr(computed, "_STEP", 40 if family == "mixtral" else 7)
    output = tr.release(tmp_path / "adapter" / "adapter_model.safetensors", tmp_path / "out", merge_into=base).output
    assert load_file(output / "model.safetensors").keys() == load_file(base / "model.safetensors").keys()
    assert_is_trained(output, model, family)
    assert_is_trained(tr.release(tmp_path / "adapter" / "whole.pt", merge_into=base).output, model, family)


@pytest.mark.parametrize(
    ("name", "stored", "expected"),
    [
        ("transformer.h.0.attn.weight", ["h.0.attn.weight", "wte.weight"], 0),
        ("encoder.layer.0.LayerNorm.bias", ["bert.encoder.layer.0.LayerNorm.beta", "cls.bias"], 0),
        ("model.language_model.layers.0.q.weight", ["visual.blocks.0.q.weight", "model.layers.0.q.weight"], 1),
        ("model.vision_tower.layers.0.q.weight", ["visual.blocks.0.q.weight", "model.layers.0.q.weight"], None),
        ("model.vision_model.layers.0.q.weight", ["visual.blocks.0.q.weight", "model.layers.0.q.weight"], None),
        ("layers.0.q.weight", ["text_model.layers.0.q.weight", "vision_model.layers.0.q.weight"], None),
        ("lm_head.weight", ["gpt_neox.layers.0.q.weight", "embed_out.weight"], None),
    ],
)
def test_a_name_is_never_paired_with_another_towers(name, stored, expected):
    assert pair([name], stored) == ({} if expected is None else {name: stored[expected]})
