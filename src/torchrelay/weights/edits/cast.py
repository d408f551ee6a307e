"""Casts floating tensors as they stream, with PyTorch's rounding."""

from collections.abc import Iterator
from dataclasses import dataclass

from torchrelay._errors import TorchrelayError, UsageError
from torchrelay.formats.core.dtypes import DTYPES, DType
from torchrelay.formats.core.tensor import LazyTensor, Shape
from torchrelay.formats.safetensors import Streamed

TARGETS = ("float32", "float16", "bfloat16")


def target_dtype(dtype: object) -> DType:
    """The type that a name, or a `torch.dtype`, stands for."""
    name = str(dtype).removeprefix("torch.")
    if name not in TARGETS:
        raise UsageError(f"Weights cannot be cast to {dtype!r}. Choose one of {', '.join(TARGETS)}.")
    return DTYPES[name]


def cast(name: str, tensor: LazyTensor, dtype: DType | None) -> Streamed:
    if dtype is None or tensor.dtype is dtype or tensor.dtype.kind != "float":
        return tensor
    return _Cast(name, tensor, dtype, tensor.shape)


@dataclass
class _Cast:
    name: str
    source: LazyTensor
    dtype: DType
    shape: Shape

    def chunks(self) -> Iterator[memoryview]:
        import numpy as np

        bits = self.dtype.bits
        infinity = np.array(np.inf, self.dtype.numpy).view(bits)
        magnitude = bits.type(np.iinfo(bits).max >> 1)
        for chunk in self.source.chunks():
            values = np.frombuffer(chunk, self.source.dtype.numpy)
            with np.errstate(all="ignore"):
                # PyTorch goes through float32, so a float64 is rounded twice.
                result = values.astype(np.float32, copy=False).astype(self.dtype.numpy, copy=False).view(bits)
                sizes = result & magnitude
                if sizes.max() >= infinity:
                    overflowed = values[sizes == infinity].astype(np.float64)
                    self._refuse(overflowed[np.isfinite(overflowed)][:1].tolist())
            yield result.view(np.uint8).data

    def _refuse(self, overflowed: list[float]) -> None:
        if overflowed:
            self.source.verify()  # damage is the likelier cause, and needs another remedy
            remedy = (
                "Use --dtype bfloat16, which has float32's range" if self.dtype.name == "float16" else "Do not cast"
            )
            raise TorchrelayError(
                f"{self.name!r} would overflow {self.dtype}: it holds {overflowed[0]:.6g}, which would become "
                f"infinity. {remedy}."
            )
