"""What two-way quantisation is asked for."""

from dataclasses import dataclass

import numpy as np

from jaxattn.formats import SCALE_BLOCK
from jaxattn.lowering.quantize.operands import Scheme


@dataclass(frozen=True)
class TwoWayOptions:
    dtype: np.dtype
    straight: int | None
    transposed: int | None
    """Rows in a block of each copy, 1 or 128, or None if that copy is not wanted. A block has 128 columns."""
    scale_dtype: np.dtype = np.dtype(np.float32)  # noqa: RUF009

    @property
    def schemes(self) -> tuple[Scheme | None, Scheme | None]:
        def scheme(rows: int | None) -> Scheme | None:
            return Scheme((rows, SCALE_BLOCK), self.dtype, self.scale_dtype) if rows else None

        return scheme(self.straight), scheme(self.transposed)
