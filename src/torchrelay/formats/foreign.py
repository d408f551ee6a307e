"""Names the files that we do not read, and says what to do about each."""

import re

from torchrelay._errors import DamagedFileError, FormatError
from torchrelay._text import size_text
from torchrelay.formats.core.storage import truncated

_ORIGINAL = "Name the PyTorch checkpoint that it was made from"
_UNPACK = "Unpack it, and name the checkpoint inside"
_DOWNLOAD = "Download it again, from the file's direct link and signed in if need be"

# Each pattern is matched at the start of the file.
_KINDS = [
    (rb"(?is)(\xef\xbb\xbf)?\s*(<!--.*)?<(!doctype|html|head|body|meta|script)", "an HTML page", _DOWNLOAD),
    (rb"(\xef\xbb\xbf)?\s*<(\?xml|Error)", "an XML document, perhaps a server's error message", _DOWNLOAD),
    (rb"/annex/objects/|(\.\./)*\.git/annex/", "a git-annex pointer", "Run git annex get"),
    (rb"GGUF|lmgg|fmgg|tjgg", "a GGUF or GGML model", _ORIGINAL),
    (rb"\x08[\x01-\x20][\x12\x1a\x22\x28\x32\x3a\x42]", "an ONNX model", _ORIGINAL),
    (rb"(?s)....TFL3", "a TensorFlow Lite model", _ORIGINAL),
    (rb"(?s)....ET\d\d", "an ExecuTorch program", _ORIGINAL),
    (rb"\x89HDF", "an HDF5 file, as Keras writes", "Load it with Keras or h5py"),
    (rb"\x93NUMPY", "a NumPy array", "Load it with numpy.load"),
    (rb"BZh\d|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf|Rar!|\x04\x22\x4d\x18", "compressed, and not with gzip", _UNPACK),
    (rb"\x1f\x8b", "compressed more than once", _UNPACK),
    (rb"PK\x05\x06", "an empty zip archive", _DOWNLOAD),
    (rb"\x80[\x02-\x05]", "a plain pickle, which torch.save did not write", "If you trust it, save it with torch.save"),
    (rb"(\xef\xbb\xbf)?\s*[{\[]\s*[\"{\[]", "a JSON document", "Name the weights, their index or their folder"),
    (rb"\0{64}", "zeros, as a crash or an unfinished download leaves", "Copy or download it again"),
]
_STARTS = (b"PK\x03\x04", b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19")


def refusal(name: str, head: bytes) -> FormatError:
    """The error for a file that starts with `head`, and that no reader takes."""
    if not head:
        return DamagedFileError(
            f"{name} is empty: it has 0 bytes. Copy or download it again, or use an earlier checkpoint."
        )
    if re.match(rb"(\xef\xbb\xbf)?version https://(git-lfs|hawser)", head):
        stated = re.search(rb"size (\d{1,18})", head)
        weights = f"the {size_text(int(stated[1]))} of weights" if stated else "the weights"
        return FormatError(f"{name} is a Git LFS pointer, not {weights}. Run git lfs pull in its repository.")
    if any(start.startswith(head) for start in _STARTS) or (len(head) < 9 and b"\0" in head):
        return truncated(name, f"it has only {len(head)} bytes")
    for pattern, kind, remedy in _KINDS:
        if re.match(pattern, head):
            return refused(name, kind, remedy)
    return FormatError(
        f"{name} is not a checkpoint that torchrelay reads: it starts with {head[:24]!r}. "
        "Name a PyTorch, safetensors or Torch7 file, or a checkpoint folder."
    )


def refused(name: str, kind: str, remedy: str) -> FormatError:
    return FormatError(f"{name} is {kind}, not a checkpoint that torchrelay reads. {remedy}.")
