"""Tiny random models of transformers, and batches whose rows have uneven numbers of labels."""

import torch

ROWS, LENGTH, VOCABULARY = 7, 6, 40
SIZES = {
    "vocab_size": VOCABULARY,
    **dict.fromkeys(("hidden_size", "d_model", "embedding_size", "pooler_hidden_size", "word_embed_proj_dim"), 16),
    **dict.fromkeys(("intermediate_size", "d_ff", "encoder_ffn_dim", "decoder_ffn_dim", "ffn_dim", "hidden_dim"), 16),
    **dict.fromkeys(("num_hidden_layers", "num_decoder_layers", "decoder_layers"), 1),
    **dict.fromkeys(("num_attention_heads", "num_key_value_heads", "decoder_attention_heads"), 2),
    **dict.fromkeys(("head_dim", "d_kv", "image_size"), 8),
    **dict.fromkeys(("patch_size", "rotary_dim", "num_local_experts"), 4),
    "max_position_embeddings": 32,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "decoder_start_token_id": 1,
}
CONVOLUTIONS = {"embedding_size": 4, "hidden_sizes": [4], "depths": [1], "layer_type": "basic"}
SPEECH = {
    "conv_dim": (8,),
    "conv_stride": (5,),
    "conv_kernel": (10,),
    "num_conv_pos_embeddings": 4,
    "num_conv_pos_embedding_groups": 2,
    "mask_time_prob": 0.0,
}


def config(family, dropout=0.0, **settings):
    import transformers

    defaults = transformers.AutoConfig.for_model(family)
    sizes = {defaults.attribute_map.get(k, k): v for k, v in SIZES.items()}
    sizes = {k: v for k, v in sizes.items() if k in vars(defaults) or k.endswith("token_id")}
    rates = {k: dropout for k, v in vars(defaults).items() if "drop" in k and isinstance(v, float)}
    return transformers.AutoConfig.for_model(family, **sizes | rates | {"classifier_dropout": dropout} | settings)


def model(head, family, **settings):
    import transformers

    torch.manual_seed(0)
    return getattr(transformers, f"AutoModelFor{head}").from_config(config(family, **settings)).train()


def text(rows=ROWS):
    generator = torch.Generator().manual_seed(0)
    lengths = torch.tensor([6, 3, 5, 2, 6, 4, 2] * rows)[:rows, None]
    mask = (torch.arange(LENGTH) < lengths).long()
    ids = torch.randint(3, VOCABULARY, (rows, LENGTH), generator=generator) * mask
    return {"input_ids": ids.scatter(1, lengths - 1, 2), "attention_mask": mask}


def batch(head, rows=ROWS):
    generator, inputs = torch.Generator().manual_seed(1), text(rows)
    tokens = inputs["input_ids"].where(inputs["attention_mask"] == 1, -100)
    tokens[2:4] = -100  # A whole shard has no label.
    tokens[0, :2] = -100
    classes = torch.randint(2, (rows,), generator=generator)
    if head in ("CausalLM", "MaskedLM", "Seq2SeqLM"):
        return inputs | {"labels": tokens}
    if head == "TokenClassification":
        return inputs | {"labels": tokens.where(tokens < 0, tokens % 2)}
    if head == "SequenceClassification":
        return inputs | {"labels": classes.index_fill(0, torch.tensor(1), -100)}
    if head == "PreTraining":
        return inputs | {"labels": tokens, "next_sentence_label": classes}
    if head == "MultipleChoice":
        return {name: torch.stack([value, value.flip(0)], 1) for name, value in inputs.items()} | {"labels": classes}
    if head == "QuestionAnswering":  # Answers that lie past the end are ignored, the start and the end separately.
        starts, ends = torch.tensor([[0, 9, 1, 1, 2, 0, 1], [9, 9, 9, 1, 3, 2, 1]])
        return inputs | {"start_positions": starts, "end_positions": ends}
    if head == "ImageClassification":
        return {"pixel_values": torch.randn(rows, 3, 8, 8, generator=generator), "labels": classes}
    if head == "SemanticSegmentation":
        labels = torch.randint(2, (rows, 8, 8), generator=generator)
        labels[:3, :5] = 255
        return {"pixel_values": torch.randn(rows, 3, 8, 8, generator=generator), "labels": labels}
    sound = {"input_values": torch.randn(rows, 100, generator=generator)}
    return sound | {"labels": tokens if head == "CTC" else classes}
