"""Stock models whose own `forward` needs the whole batch, each with a batch and the name of a layer that does not."""

import os
import warnings
from contextlib import contextmanager
from functools import cache

import torch

import torchrelay as tr
from tests.integrations import tiny

IMAGE = tiny.VOCABULARY - 1
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = TOWER | {"vocab_size": tiny.VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
VISION = TOWER | {"image_size": 8, "patch_size": 4}


def clip():
    import transformers

    model = transformers.CLIPModel(transformers.CLIPConfig(text_config=TEXT, vision_config=VISION))
    batch = tiny.text() | {"pixel_values": torch.randn(tiny.ROWS, 3, 8, 8), "return_loss": True}
    return model, batch, "text_model.encoder.layers.0.mlp"


def detr():
    backbone = tiny.config("resnet", **tiny.CONVOLUTIONS)
    model = tiny.model("ObjectDetection", "detr", backbone_config=backbone, num_queries=3)
    boxes = [
        {"class_labels": torch.zeros(n).long(), "boxes": torch.rand(n, 4) / 2 + 0.1} for n in (1, 3, 2, 1, 0, 2, 1)
    ]
    return model, {"pixel_values": torch.randn(7, 3, 16, 16), "labels": boxes}, "model.encoder.layers.0"


def experts():
    model = tiny.model("CausalLM", "mixtral", output_router_logits=True, router_aux_loss_coef=1.0)
    return model, tiny.batch("CausalLM"), "model.layers.0.self_attn"


def bamba():
    sizes = {"mamba_n_heads": 2, "mamba_d_head": 16, "mamba_d_state": 4, "mamba_chunk_size": 4, "num_hidden_layers": 2}
    model = tiny.model("CausalLM", "bamba", attn_layer_indices=[1], z_loss_coefficient=1e-5, **sizes)
    return model, tiny.batch("CausalLM") | {"num_items_in_batch": torch.tensor(23)}, "model.layers.0.mamba"


def with_images(rows):
    ids = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": ids.where((ids > 0) & (ids < 36), -100)}


def llava(counts=(2, 0, 2, 1, 0, 0, 2)):
    """By default there are as many images as rows, so they look as if they could be cut alike."""
    import transformers

    text, vision = transformers.LlamaConfig(**TEXT), transformers.CLIPVisionConfig(**VISION | {"num_hidden_layers": 2})
    config = transformers.LlavaConfig(text_config=text, vision_config=vision, image_token_id=IMAGE, image_seq_length=4)
    batch = with_images([[IMAGE] * 4 * count + [3 + row, 5, 9] for row, count in enumerate(counts)])
    batch["pixel_values"] = torch.randn(sum(counts), 3, 8, 8)
    return transformers.LlavaForConditionalGeneration(config), batch, "model.language_model.layers.0.mlp"


def llava_with_more_images():
    return llava((3, 1, 0, 2, 1, 1, 1))


def qwen2_vl():
    import transformers

    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 2, 2]}
    config = transformers.Qwen2VLConfig(
        text_config=TEXT | {"hidden_size": 24, "num_key_value_heads": 2, "rope_parameters": rope},
        vision_config={"depth": 1, "embed_dim": 16, "hidden_size": 24, "num_heads": 2, "mlp_ratio": 1}
        | {"patch_size": 2, "spatial_merge_size": 2, "temporal_patch_size": 1},
        image_token_id=IMAGE,
        video_token_id=38,
        vision_start_token_id=37,
        vision_end_token_id=36,
    )
    heights = 2, 4, 2, 6, 4, 2, 2
    batch = with_images([[37] + [IMAGE] * height + [36, 3 + row, 5, 9] for row, height in enumerate(heights)])
    batch["pixel_values"] = torch.randn(4 * sum(heights), 12)
    batch["image_grid_thw"] = torch.tensor([[1, height, 4] for height in heights])
    batch["mm_token_type_ids"] = (batch["input_ids"] == IMAGE).int()
    return transformers.Qwen2VLForConditionalGeneration(config), batch, "model.language_model.layers.0.mlp"


IN_A_JOB = clip, detr, experts, llava, qwen2_vl
BUILDERS = *IN_A_JOB, bamba, llava_with_more_images


class Counting(torch.nn.Linear):
    def forward(self, x):
        os.environ["LAST_ROWS"] = str(x.shape[self.dim])  # The engine would take a global for the module's state.
        return super().forward(x)


def count_rows(module, dim=0):
    """Have a module's last linear layer tell `last_rows` of its calls in this process."""
    layer = [each for each in module.modules() if type(each) is torch.nn.Linear][-1]
    layer.__class__, layer.dim = Counting, dim


def last_rows():
    return int(os.environ.pop("LAST_ROWS"))


@contextmanager
def repairing():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*gets the whole batch on one device", tr.TorchrelayWarning)
        yield


@cache
def results(build, *devices, **options):
    """The outputs, gradients and buffers of a second step, and the rows that the sound layer last had here."""
    torch.manual_seed(0)
    model, batch, sound = build()
    count_rows(model.get_submodule(sound))
    if devices:
        tr.parallelize(model, *devices, **options)
    for _ in range(2):
        model.zero_grad()
        with repairing():
            output = model(**batch)
        output.loss.backward()
    outputs = {name: value for name, value in output.items() if isinstance(value, torch.Tensor)}
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return (outputs, gradients, dict(model.named_buffers())), last_rows()
