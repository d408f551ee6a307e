"""LoRA adapters, as PEFT and diffusers save them.

`adapter` reads one, and `neighbours` adds the trained weights that lie beside it. `layout` says where its tensors lie
in a base, `folding` adds them with the arithmetic of `updates`, and `merging` does both for each component.
`averaging` takes the mean of adapters alone.
"""
