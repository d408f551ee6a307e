"""Element types, under PyTorch's names."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class DType:
    """One element type. There is one instance of each, in `DTYPES`."""

    name: str
    size: int  # bytes an element
    kind: Literal["float", "complex", "int", "bool", "packed"]
    code: str | None  # what safetensors calls it, if it can store it

    def __repr__(self) -> str:
        return self.name

    @property
    def numpy(self) -> "np.dtype[Any]":
        """The NumPy type that gives the elements' values. Packed types appear as raw bytes."""
        import numpy as np

        if self.name == "bfloat16" or self.name.startswith("float8"):
            import ml_dtypes

            return np.dtype(getattr(ml_dtypes, self.name))
        return self.bits if self.kind == "packed" else np.dtype(self.name)

    @property
    def bits(self) -> "np.dtype[Any]":
        """A NumPy type of the same size, for moving elements without interpreting them."""
        import numpy as np

        return np.dtype(f"u{self.size}" if self.size <= 8 else f"V{self.size}")

    # A bfloat16 is the upper half of a float32. Shifting is faster than ml_dtypes' casts, and spares its import, which
    # takes longer than casting a gigabyte.

    def decode(self, bits: "NDArray[Any]") -> "NDArray[Any]":
        """The values of elements, in a type that NumPy computes with."""
        if self.name != "bfloat16":
            return bits.view(self.numpy)
        wide = bits.astype("u4")
        wide <<= 16
        return wide.view("f4")

    def encode(self, values: "NDArray[Any]") -> "NDArray[Any]":
        """The bits of a flat run of values, rounded to even, and by way of float32 if the type is narrower."""
        import numpy as np

        with np.errstate(all="ignore"):
            values = values.astype("f4", copy=False) if self.size < 4 else values
            if self.name != "bfloat16":
                return values.astype(self.numpy, copy=False).view(self.bits)
            wide = values.view("u4") >> 16
            wide &= 1  # a tie goes up only if that makes the result even
            wide += values.view("u4")
            wide += 0x7FFF
            wide >>= 16
            if np.isnan(values.max(initial=0)):  # the carry could turn a NaN into infinity or zero
                wide[np.isnan(values)] = 0x7FC0
        return wide.astype("u2")


DTYPES = {
    dtype.name: dtype
    for dtype in (
        DType("float64", 8, "float", "F64"),
        DType("float32", 4, "float", "F32"),
        DType("float16", 2, "float", "F16"),
        DType("bfloat16", 2, "float", "BF16"),
        DType("float8_e4m3fn", 1, "float", "F8_E4M3"),
        DType("float8_e5m2", 1, "float", "F8_E5M2"),
        DType("float8_e4m3fnuz", 1, "float", "F8_E4M3FNUZ"),
        DType("float8_e5m2fnuz", 1, "float", "F8_E5M2FNUZ"),
        DType("float8_e8m0fnu", 1, "float", "F8_E8M0"),
        DType("float4_e2m1fn_x2", 1, "packed", "F4"),
        DType("complex128", 16, "complex", None),
        DType("complex64", 8, "complex", "C64"),
        DType("complex32", 4, "packed", None),
        DType("int64", 8, "int", "I64"),
        DType("int32", 4, "int", "I32"),
        DType("int16", 2, "int", "I16"),
        DType("int8", 1, "int", "I8"),
        DType("uint64", 8, "int", "U64"),
        DType("uint32", 4, "int", "U32"),
        DType("uint16", 2, "int", "U16"),
        DType("uint8", 1, "int", "U8"),
        DType("bool", 1, "bool", "BOOL"),
    )
}
