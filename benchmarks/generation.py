"""`generate` of a Llama of 4 layers and width 512: 32 new tokens for each of 64 prompts of 32.

Ours has `methods=["generate"]` on 2 devices. The peer is the plain model, with one thread on the CPU.
"""

import copy

from benchmarks.harness import Row, in_turn, timed
from benchmarks.trainer import machine

PROMPTS, LENGTH, WIDTH, ROUNDS = 64, 32, 512, 7
SEARCHES = {"Greedy": {}, "Sampling": {"do_sample": True}, "2 beams": {"num_beams": 2}}


def rows():
    import torch
    import transformers

    import torchrelay as tr

    (device, most), sizes = machine(), {"hidden_size": WIDTH, "intermediate_size": 2 * WIDTH, "num_hidden_layers": 4}
    torch.manual_seed(0)
    torch.set_num_threads(1)
    config = transformers.LlamaConfig(vocab_size=2048, num_attention_heads=4, eos_token_id=None, **sizes)
    plain = transformers.LlamaForCausalLM(config).to(device).eval()
    ours = tr.parallelize(copy.deepcopy(plain), min(2, most), micro_batch_size=PROMPTS // 2, methods=["generate"])
    prompts = torch.randint(2048, (PROMPTS, LENGTH), device=device)
    for name, search in SEARCHES.items():
        settings = {"attention_mask": torch.ones_like(prompts), "max_new_tokens": LENGTH, "pad_token_id": 0, **search}
        contenders = {
            kind: timed(lambda model=model, settings=settings: model.generate(prompts, **settings).cpu())
            for kind, model in (("ours", ours), ("plain", plain))
        }
        costs = in_turn(contenders, ROUNDS)
        yield Row("CUDA " * (device == "cuda") + name, costs["ours"], "one device", costs["plain"])
