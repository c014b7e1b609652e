"""Notes the first call of each of PyTorch's functions."""

import torch
from torch.overrides import TorchFunctionMode


class FirstSizes(TorchFunctionMode):
    """How many elements each function had in its first call, for each type."""

    def __init__(self):
        super().__init__()
        self.sizes = {}

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if args and isinstance(args[0], torch.Tensor):
            self.sizes.setdefault(f"{func.__name__} {args[0].dtype}", args[0].numel())
        return func(*args, **(kwargs or {}))
