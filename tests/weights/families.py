"""Tiny models of many families of transformers, and the adapters that the sweep trains on them."""

import copy
import re

import torch
import transformers as T
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from torch import nn
from transformers.pytorch_utils import Conv1D

VOCABULARY = 41
BLOCKS = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = BLOCKS | {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = TEXT | {"num_key_value_heads": 2}
VISION = BLOCKS | {"image_size": 8, "patch_size": 4}
EXPERTS = DECODER | {"num_experts_per_tok": 2}
SIDES = {"d_model": 16} | {
    f"{side}_{key}": size
    for side in ("encoder", "decoder")
    for key, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 24}.items()
}
TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
RESNET = {"embedding_size": 8, "hidden_sizes": [8, 12], "depths": [1, 1]}
T5 = TOKENS | {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2}
IMAGE_TOKEN = 39


def _pixels(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


IDS = {"input_ids": torch.tensor([[5, 7, 12, 3, 9, 2]])}
PAIR = IDS | {"decoder_input_ids": IDS["input_ids"]}
IMAGE = {"pixel_values": _pixels(1, 3, 8, 8)}
BOTH = IMAGE | {"input_ids": torch.tensor([[5, *[IMAGE_TOKEN] * 4, 7, 2]])}
PATCHES = {
    "input_ids": BOTH["input_ids"],
    "mm_token_type_ids": (BOTH["input_ids"] == IMAGE_TOKEN).int(),
    "pixel_values": _pixels(16, 3 * 2 * 4 * 4),
    "image_grid_thw": torch.tensor([[1, 4, 4]]),
}

# By name: the class, its config and its inputs.
FAMILIES = {
    "llama": ("LlamaForCausalLM", DECODER, IDS),
    "qwen2, tied": ("Qwen2ForCausalLM", DECODER | {"tie_word_embeddings": True}, IDS),
    "gemma2": ("Gemma2ForCausalLM", DECODER | {"head_dim": 8}, IDS),
    "phi3": ("Phi3ForCausalLM", DECODER, IDS),
    "gpt2": ("GPT2LMHeadModel", TOKENS | {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 8}, IDS),
    "gpt-neox": ("GPTNeoXForCausalLM", TEXT, IDS),
    "opt": ("OPTForCausalLM", TEXT | {"ffn_dim": 24, "word_embed_proj_dim": 16, "max_position_embeddings": 8}, IDS),
    "bloom": ("BloomForCausalLM", TOKENS | {"hidden_size": 16, "n_layer": 1, "n_head": 2}, IDS),
    "biogpt": ("BioGptForCausalLM", TEXT | {"max_position_embeddings": 8}, IDS),
    "mixtral": ("MixtralForCausalLM", EXPERTS | {"num_local_experts": 3}, IDS),
    "qwen3-moe": ("Qwen3MoeForCausalLM", EXPERTS | {"num_experts": 3, "moe_intermediate_size": 8}, IDS),
    "gpt-oss": ("GptOssForCausalLM", EXPERTS | {"num_local_experts": 3, "head_dim": 8}, IDS),
    "bert": ("BertForMaskedLM", TEXT, IDS),
    "roberta": ("RobertaForMaskedLM", TEXT, IDS),
    "distilbert": ("DistilBertForMaskedLM", TOKENS | {"dim": 16, "hidden_dim": 24, "n_layers": 1, "n_heads": 2}, IDS),
    "modernbert": ("ModernBertForMaskedLM", TEXT | {"cls_token_id": 1, "sep_token_id": 2}, IDS),
    "nomic-bert": ("NomicBertModel", TEXT | {"head_dim": 8}, IDS),
    "bart": ("BartForConditionalGeneration", TOKENS | SIDES | {"max_position_embeddings": 8}, PAIR),
    "t5": ("T5ForConditionalGeneration", T5, PAIR),
    "whisper": (
        "WhisperForConditionalGeneration",
        TOKENS | SIDES | {"num_mel_bins": 4, "max_source_positions": 4, "decoder_start_token_id": 1},
        {"input_features": _pixels(1, 4, 8), "decoder_input_ids": IDS["input_ids"]},
    ),
    "vit": ("ViTForImageClassification", VISION | {"num_labels": 5}, IMAGE),
    "resnet": ("ResNetForImageClassification", RESNET | {"num_labels": 5}, IMAGE),
    "detr": (
        "DetrForObjectDetection",
        SIDES | {"num_queries": 3, "num_labels": 5, "backbone_config": RESNET | {"model_type": "resnet"}},
        {"pixel_values": _pixels(1, 3, 32, 32)},
    ),
    "clip": ("CLIPModel", {"text_config": TEXT, "vision_config": VISION, "projection_dim": 6}, IDS | IMAGE),
    "siglip": ("SiglipModel", {"text_config": TEXT, "vision_config": VISION}, IDS | IMAGE),
    "llava": (
        "LlavaForConditionalGeneration",
        {"text_config": DECODER, "vision_config": VISION, "image_token_index": IMAGE_TOKEN, "vision_feature_layer": -1},
        BOTH,
    ),
    "qwen2-vl": (
        "Qwen2VLForConditionalGeneration",
        {
            "text_config": DECODER | {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 1, 1]}},
            "vision_config": {"depth": 1, "embed_dim": 16, "hidden_size": 16, "num_heads": 2, "patch_size": 4},
            "image_token_id": IMAGE_TOKEN,
        },
        PATCHES,
    ),
    "gemma3": (
        "Gemma3ForConditionalGeneration",
        {
            "text_config": DECODER | {"head_dim": 8},
            "vision_config": VISION | {"vision_use_head": False},
            "mm_tokens_per_image": 4,
            "image_token_index": IMAGE_TOKEN,
        },
        BOTH,
    ),
}


def save_base(family, folder):
    """Save a family's model, with weights large enough for each to show in the outputs."""
    name, settings, _ = FAMILIES[family]
    torch.manual_seed(0)
    cls = getattr(T, name)
    model = cls(cls.config_class(**copy.deepcopy(settings)))
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) / 10
    model.save_pretrained(folder)
    if family in ("bert", "gpt2"):  # under the names that the published ones have
        tensors = {
            _as_published(name): tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()
        }
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def _as_published(name):
    name = name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta")
    return name.removeprefix("transformer.")


def _name_of(model, module):
    return next(name for name, each in model.named_modules() if each is module)


def _ends(model):
    """The names of the input embedding and the head."""
    return [_name_of(model, each) for each in (model.get_input_embeddings(), model.get_output_embeddings())]


def _inner(model):
    """The layers that LoRA can adapt, without the last, which is a head."""
    kinds = nn.Conv2d if isinstance(model, T.ResNetPreTrainedModel) else (nn.Linear, Conv1D)
    return [
        name
        for name, each in model.named_modules()
        if isinstance(each, kinds) and not re.search("head|classifier", name)
    ][:-1]


def _grown(model):
    model.resize_token_embeddings(VOCABULARY + 6, mean_resizing=False)
    return model


def _small_modules(model):
    """The norms, and the routers of experts."""
    found = [name for name, each in model.named_modules() if re.search("(Layer|RMS)Norm|Router", type(each).__name__)]
    return found or ["classifier"]


def _has_tokens(family):
    return re.search("LM|Generation", FAMILIES[family][0])


def _has_experts(family):
    return "num_experts_per_tok" in FAMILIES[family][1]


def _has_labels(family):
    return "num_labels" in FAMILIES[family][1]


def _can_classify(family):
    return family in ("llama", "qwen2, tied", "gpt2", "gpt-neox", "mixtral", "bert", "roberta", "distilbert", "bart")


# By name: the families that it suits, and from the loaded base, the options of its LoraConfig.
RECIPES = {
    "all-linear": (bool, lambda m: {"target_modules": _inner(m) if "ResNet" in type(m).__name__ else "all-linear"}),
    "biases": (bool, lambda m: {"bias": "all", "use_rslora": True}),
    "DoRA": (bool, lambda m: {"use_dora": True, "rank_pattern": {_inner(m)[0]: 3}, "alpha_pattern": {_inner(m)[1]: 1}}),
    "norms": (bool, lambda m: {"modules_to_save": _small_modules(m)}),
    "saved head": (_has_tokens, lambda m: {"modules_to_save": _ends(m)[1:]}),
    "saved embedding": (_has_tokens, lambda m: {"modules_to_save": _ends(m)[:1]}),
    "adapted ends": (_has_tokens, lambda m: {"target_modules": [*_ends(m), *_inner(m)]}),
    "tied ends": (_has_tokens, lambda m: {"modules_to_save": _ends(m)[:1], "ensure_weight_tying": True}),
    "new tokens": (_has_tokens, lambda m: {"target_modules": _inner(_grown(m))}),
    "new tokens, saved": (_has_tokens, lambda m: {"modules_to_save": _ends(_grown(m))}),
    "experts": (_has_experts, lambda m: {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}),
    "new labels": (_has_labels, lambda m: {"modules_to_save": ["classifier", "class_labels_classifier"]}),
    "new head": (_can_classify, lambda m: {"task_type": "SEQ_CLS"}),
}


def train(family, recipe, base, adapter):
    """Load the base as users do, move all that the recipe trains, and save the adapter. Gives the trained model."""
    torch.manual_seed(1)
    cls = T.AutoModelForSequenceClassification if recipe == "new head" else getattr(T, FAMILIES[family][0])
    labels = {"num_labels": 3, "ignore_mismatched_sizes": True} if recipe in ("new labels", "new head") else {}
    model = cls.from_pretrained(base, **labels)
    options = RECIPES[recipe][1](model)
    config = LoraConfig(**{"r": 2, "lora_alpha": 5, "target_modules": _inner(model)} | options)
    model = get_peft_model(model, config).eval()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn_like(parameter) / 5
    model.save_pretrained(adapter, save_embedding_layers="new tokens" in recipe or "auto")
    return model


def outputs(model, family):
    with torch.no_grad():
        found = model(**FAMILIES[family][2])
    return {name: value for name, value in found.items() if isinstance(value, torch.Tensor)}
