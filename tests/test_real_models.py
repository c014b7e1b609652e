"""Published checkpoints, from the hub to a validated bundle."""

from pathlib import Path

import huggingface_hub
import pytest
import torch
import transformers

from benchmarks.shipped_formats import as_fp8
from hloflow.runtime import load
from hloflow.runtime.generate import session
from hloflow.runtime.generate.tokenizer import Text
from hloflow.storage.bundle.reader import Bundle
from tests.pipeline import convert_directly

pytestmark = pytest.mark.slow

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = (
    "Once upon a time, in a village by the sea,",
    "The three laws of thermodynamics are",
    "def merge_sort(items):\n    ",
    "Les châteaux de la Loire sont célèbres 🙂 parce que",
    "Here is a long list of animals, with one fact about each:\n1.",
)


@pytest.mark.parametrize(
    ("name", "functions"),
    [
        ("distilbert/distilgpt2", ["forward", "prefill", "decode"]),
        ("google-bert/bert-base-uncased", ["forward"]),
        ("google/vit-base-patch16-224", ["forward"]),
        ("google-t5/t5-small", ["forward"]),
    ],
)
def test_real_model_converts_and_validates(tmp_path, name, functions):
    summary = convert_directly(name, tmp_path / "b", seq_len=32)
    assert summary.validation.targets == {"cpu": "run and passed"}
    bundle = Bundle.open(tmp_path / "b")
    assert list(bundle.manifest.functions) == functions
    if "vit" not in name:
        theirs = transformers.AutoTokenizer.from_pretrained(name)(PROMPTS[3])["input_ids"]
        assert Text(bundle).encode(PROMPTS[3]) == theirs


def test_smollm2_gives_transformers_greedy_tokens_exactly(tmp_path):
    convert_directly(SMOLLM2, tmp_path / "b", dtype="f32")
    loaded, text = load(tmp_path / "b"), Text(Bundle.open(tmp_path / "b"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    for prompt in PROMPTS:
        given = tokenizer(prompt, return_tensors="pt")
        # With no stop token, so that every prompt is followed for all 64.
        made = model.generate(**given, max_new_tokens=64, do_sample=False, eos_token_id=None)
        theirs = made[0, given["input_ids"].shape[1] :].tolist()
        assert len(theirs) == 64
        assert list(session.greedy(loaded, text.encode(prompt), 64)) == theirs

    question = "What is the capital of France?"
    chat = tokenizer.apply_chat_template(
        [{"role": "user", "content": question}], add_generation_prompt=True
    )
    assert text.encode(question, chat=True) == chat["input_ids"]
    assert "Paris" in "".join(loaded.generate(question, 16, chat=True))

    def their_tokens(ids, count, **settings):
        given = torch.tensor([ids])
        made = model.generate(
            given, attention_mask=given >= 0, max_new_tokens=count, do_sample=False, **settings
        )
        return made[0, len(ids) :].tolist()

    ids = text.encode("".join(f"{n}. {PROMPTS[n % 5]} {n * n}.\n" for n in range(120)))[:1500]
    assert len(ids) == 1500
    assert list(session.greedy(loaded, ids, 32)) == their_tokens(ids, 32, eos_token_id=None)

    messages = []
    for turn in ("My cat is called Biscuit.", question, "What is my cat called?"):
        messages.append({"role": "user", "content": turn})
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        answer = "".join(loaded.generate(messages, 48))
        assert answer == tokenizer.decode(their_tokens(ids, 48), skip_special_tokens=True)
        messages.append({"role": "assistant", "content": answer})
    assert "Biscuit" in answer


def test_smollm2_in_fp8_answers_from_its_bundle(tmp_path):
    plain = Path(
        huggingface_hub.snapshot_download(SMOLLM2, allow_patterns=["*.json", "model.safetensors"])
    )
    source = as_fp8(plain, tmp_path / "fp8", block=64)
    summary = convert_directly(source, tmp_path / "b", seq_len=64)
    assert summary.weight_bytes < 1.05 * (source / "model.safetensors").stat().st_size
    answer = load(tmp_path / "b").generate("What is the capital of France?", 16, chat=True)
    assert "Paris" in "".join(answer)
