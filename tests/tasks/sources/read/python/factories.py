"""Factories of small Python models."""

import textwrap


def factory(folder, code, name="model"):
    (folder / f"{name}.py").write_text(textwrap.dedent(code))
    return f"{folder}/{name}:build"


TIED = """
    import torch

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = torch.nn.Linear(16, 16), torch.nn.Linear(16, 16)
            self.b.weight = self.a.weight
            self.norm = torch.nn.BatchNorm1d(16)
            self.register_buffer("ramp", torch.arange(16.0, device="cpu"), persistent=False)

        def forward(self, pair, scale=1):
            return self.b(self.norm(self.a(pair[0]))) * scale + (pair[1] * self.ramp).bfloat16()

    def build():
        with torch.device("meta"):
            net = Net()
        return net, {"pair": [torch.ones(2, 16), torch.ones(2, 16)], "scale": 3}
"""

SCALED = """
    import jax, numpy as np

    def build():
        x, parameters = np.ones((2, 16), "f4"), {{"w": np.eye(16, dtype="f4")}}
        return lambda p, x: x @ p["w"] * {factor}, x, parameters
"""
