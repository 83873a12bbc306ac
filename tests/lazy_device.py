"""PyTorch's lazy device is not the CPU and needs no hardware, so what a GPU would be asked can be counted."""

import functools

import torch
import torch._lazy.ts_backend
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
HIDDEN_WAITS = {aten.bincount, aten.nonzero, aten.masked_select, aten.index, aten._unique2, aten.histc}


class Count(TorchDispatchMode):
    operators = waits = uploads = sorted = largest = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        results = tree_leaves(result)
        if any(torch.is_tensor(x) and not x.is_cpu for x in tree_leaves((args, kwargs))):
            self.waits += op.overloadpacket in HIDDEN_WAITS
            self.waits += any(not torch.is_tensor(x) or x.is_cpu for x in results)
            self.sorted += args[0].numel() if op.overloadpacket is aten.sort else 0
            # The lazy device has a `_copy` operator in place of each view.
            if op is aten._to_copy.default or not (
                op.is_view or op.overloadpacket.__name__.endswith("_copy")
            ):
                self.operators += 1
                self.largest = max(self.largest, *(x.numel() for x in results if torch.is_tensor(x)), 0)
        elif op is aten._to_copy.default:
            self.uploads += not result.is_cpu
        return result


@functools.cache
def lazy_device():
    torch._lazy.ts_backend.init()
    return torch.device("lazy")
