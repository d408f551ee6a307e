"""Bounds that no real checkpoint meets, and that keep a damaged or hostile one from exhausting the machine."""

from torchrelay._errors import FormatError

NESTING = 1000  # containers inside containers; Python itself pickles half as many at most
PICKLE_STEPS = 50_000_000  # a tensor takes about 30
HEADER_BYTES = 100_000_000  # a safetensors header or a JSON index; the safetensors library has the same bound
DIMENSIONS = 32  # of one tensor
NAMES = 2_000_000  # entries in one walk of a tree, a shared container counting once for each of its names
TAR_MEMBERS = 100_000  # which can only be listed by reading each one's header
KEY_LENGTH = 4096  # characters in a dotted key
EXPANSION_RATIO = 100  # unpacked bytes for each stored byte ...
EXPANSION_FLOOR = 1 << 30  # ... once there are more of them than this


def check_expansion(subject: str, stored: int, expanded: int, *, floor: int = EXPANSION_FLOOR) -> None:
    """Refuse `stored` bytes that would grow out of all proportion, by decompression or by repeating elements."""
    if expanded > max(floor, EXPANSION_RATIO * stored):
        raise FormatError(
            f"{subject} would expand from {stored:,} bytes to {expanded:,} or more, past the limit of "
            f"{EXPANSION_RATIO} times. If you trust it, save it again uncompressed and with contiguous tensors."
        )
