"""What the names of a checkpoint's files say, in a folder or in an archive."""

import re

CHECKPOINT_SUFFIX = re.compile(
    r"(\.(safetensors|bin|pt|pth|ckpt|th|t7|pkl|tar|gz))+(\.index(\.\w+)?\.json)?$", re.IGNORECASE
)
TRAINING_STATE = re.compile(
    r"\.|(optim|optimizer|scheduler|scaler|rng_state|random_states|training_args|sampler|dl_state_dict|extra_state"
    r"|custom_checkpoint)(?![a-z])",
    re.IGNORECASE,
)
NUMBERED = re.compile(r"-([0-9]{1,6})-of-([0-9]{1,6})", re.IGNORECASE)  # a shard
# What Hugging Face's libraries call a model's weights.
PRETRAINED_WEIGHTS = re.compile(
    r"((diffusion_)?pytorch_|adapter_)?model(\.(fp|bf)\d+)?(-\d+-of-\d+)?\.(safetensors|bin)(\.index(\.\w+)?\.json)?",
    re.IGNORECASE,
)


def stem(name: str) -> str:
    """A file's name without its checkpoint suffixes."""
    return CHECKPOINT_SUFFIX.sub("", name)


def natural_order(name: str) -> list[tuple[int, str]]:
    """A sort key under which rank 10 follows rank 9."""
    return [(int(number or -1), text) for number, text in re.findall(r"([0-9]+)|([^0-9]+)", name)]
