"""Stands in for your trainer: it teaches a tiny LLaMA one short text, and saves checkpoints.

    python train.py runs/run-7 --checkpoints 2 [--learning-rate 0.003]

It goes on from the folder's last checkpoint, and saves one every 20 steps.
"""

import argparse
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

STEPS, WINDOW = 20, 64
TEXT = Path(__file__).with_name("eval.txt").read_text()


def byte_tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core)


def new_model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    config = transformers.LlamaConfig(
        vocab_size=256,
        num_hidden_layers=1,
        max_position_embeddings=WINDOW,
        bos_token_id=None,
        eos_token_id=None,
        **sizes,
    )
    return transformers.LlamaForCausalLM(config)


def train(model, learning_rate):
    ids = torch.tensor(byte_tokenizer()(TEXT)["input_ids"]).unfold(0, WINDOW, 8)
    optimiser = torch.optim.Adam(model.parameters(), learning_rate)
    for _ in range(STEPS):
        optimiser.zero_grad()
        (loss := model(ids, labels=ids).loss).backward()
        optimiser.step()
    return loss.item()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--checkpoints", type=int, default=1)
    parser.add_argument("--learning-rate", type=float, default=0.003)
    given = parser.parse_args()
    transformers.logging.disable_progress_bar()
    step = max((int(p.name.split("-")[1]) for p in given.folder.glob("checkpoint-*")), default=0)
    last = given.folder / f"checkpoint-{step}"
    model = transformers.LlamaForCausalLM.from_pretrained(last) if step else new_model()
    for _ in range(given.checkpoints):
        loss, step = train(model, given.learning_rate), step + STEPS
        for part in (model, byte_tokenizer()):
            part.save_pretrained(given.folder / f"checkpoint-{step}")
        print(f"step {step}: loss {loss:.2f}")


if __name__ == "__main__":
    main()
