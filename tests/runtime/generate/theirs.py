"""What transformers itself generates, to compare a bundle with."""

import numpy as np
import torch

from tests.architectures import OTHERS
from tests.checkpoints import ARCHITECTURES, VOCABULARY
from tests.tasks.sources.read.huggingface.running import plain_model


def their_tokens(folder, prompt, count, **settings):
    ids = torch.tensor([prompt])
    made = plain_model(folder).generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False, **settings
    )
    return made[0, len(prompt) :].tolist()


CAUSAL = [n for n in (*ARCHITECTURES, *OTHERS) if n not in ("bert", "vit", "t5")]

CAUSAL = [name for name in CAUSAL if not name.startswith(("Bart", "Roberta"))]


def text(count, seed=0):
    return np.random.default_rng(seed).integers(3, VOCABULARY, count).tolist()


def their_logits(source, ids, mask=None):
    mask = None if mask is None else torch.tensor(mask)
    return plain_model(source)(torch.tensor(ids), attention_mask=mask).logits.detach().numpy()
