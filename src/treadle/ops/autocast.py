"""Under `torch.autocast` the operands' dtypes may differ, so the operators use float32."""

import sys
from collections.abc import Sequence
from typing import Any


def widened(operands: Sequence[Any]) -> Sequence[Any]:
    torch = sys.modules["torch"]
    if torch is None or not (torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")):
        return operands

    def is_narrow(each: Any) -> bool:
        is_half = isinstance(each, torch.Tensor) and each.dtype in (torch.bfloat16, torch.float16)
        return is_half and bool(torch.is_autocast_enabled(each.device.type))

    return [each.float() if is_narrow(each) else each for each in operands]
