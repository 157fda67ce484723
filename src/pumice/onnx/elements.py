"""ONNX's element types, as far as pumice has them."""

from typing import Any

import numpy as np
import onnx

from pumice.errors import ModelError
from pumice.host.types import ELEMENTS


def type_name(code: int) -> str:
    """As ONNX Runtime spells it."""
    kinds = onnx.TensorProto.DataType
    return str(kinds.Name(code)).lower() if code in kinds.values() else f"number {code}"


def element_type(code: int, *, is_constant: bool = False) -> np.dtype[Any]:
    """A constant may be a double, which pumice holds as float32."""
    if is_constant and code == onnx.TensorProto.DOUBLE:
        return np.dtype(np.float32)
    is_defined = code in onnx.helper.get_all_tensor_dtypes()
    if not is_defined or onnx.helper.tensor_dtype_to_np_dtype(code) not in ELEMENTS:
        raise ModelError(f"pumice has no tensors of the type {type_name(code)}")
    return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(code))
