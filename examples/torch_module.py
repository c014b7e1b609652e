"""A plain PyTorch module.

    hloflow convert examples.torch_module:build out/tagger

Run as a script, it saves the same model with `torch.export`, which converts with no code at hand:

    python examples/torch_module.py out/tagger.pt2
    hloflow convert out/tagger.pt2 out/tagger-pt2
"""

import sys
from pathlib import Path

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.mix = nn.Conv1d(width, width, 3, padding=1)

    def forward(self, x):
        return x + nn.functional.gelu(self.mix(self.norm(x).mT).mT)


class Tagger(nn.Module):
    def __init__(self, words=100, width=16, tags=5):
        super().__init__()
        self.embed = nn.Embedding(words, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(3))
        self.head = nn.Linear(width, tags)

    def forward(self, words):
        x = self.embed(words)
        for block in self.blocks:
            x = block(x)
        return {"scores": self.head(x)}


def build():
    torch.manual_seed(0)
    return Tagger().eval(), (torch.randint(100, (2, 12)),)


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.export.save(torch.export.export(*build()), path)
