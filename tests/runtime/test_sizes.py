"""Choosing sizes, and texts as the input of a checkpoint's bundle."""

import functools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from tokenizers import Tokenizer, processors

from hloflow.runtime import load
from hloflow.runtime.sizes import Choice, cheapest_calls
from hloflow.runtime.texts import read_texts
from hloflow.spec.errors import InputError
from tests.checkpoints import tiny_checkpoint
from tests.pipeline import convert_directly
from tests.tasks.sources.read.huggingface.running import edit_json
from tests.tokenizer import save_tokenizer

TEXTS = ["a", "one that is far too long for the model to take whole", "middling", "b c", "é", "xyz"]


@given(
    st.lists(st.integers(1, 9), max_size=9),
    st.lists(st.tuples(st.integers(1, 5), st.integers(1, 9), st.integers(1, 30)), max_size=4),
)
def test_calls_take_every_row_once_at_the_least_cost(lengths, sizes):
    lengths = sorted(lengths, reverse=True)
    choices = {str(n): Choice(str(n), *each) for n, each in enumerate([(2, 9, 25), *sizes])}

    @functools.cache
    def least(first):
        fitting = (c for c in choices.values() if lengths[first:] and c.tokens >= lengths[first])
        return min((c.cost + least(first + c.rows) for c in fitting), default=0)

    calls = list(cheapest_calls(lengths, list(choices.values())))
    assert [n for _, rows in calls for n in lengths[rows]] == lengths
    for name, rows in calls:
        assert len(lengths[rows]) <= choices[name].rows and lengths[rows][0] <= choices[name].tokens
    assert sum(choices[name].cost for name, _ in calls) == least(0)


def with_tokenizer(folder, architecture, **config):
    tiny_checkpoint(folder, architecture, layers=1, **config)
    save_tokenizer(folder, None)
    edit_json(folder / "tokenizer_config.json", pad_token="<unk>", model_max_length=20)
    return str(folder)


def test_texts_are_embedded_as_the_library_does(tmp_path, hloflow):
    torch.manual_seed(0)
    steps = [
        modules.Transformer(with_tokenizer(tmp_path / "base", "BertModel")),
        modules.Pooling(32),
    ]
    theirs = SentenceTransformer(modules=steps, device="cpu", prompts={"query": "q:"})
    theirs.save(str(tmp_path / "m"), create_model_card=False)
    convert_directly(tmp_path / "m", tmp_path / "b", batch=4, seq_len="8,20")
    ours = load(tmp_path / "b")
    for prompt in (None, "query"):
        made = ours.run_texts(TEXTS, prompt)["sentence_embedding"]
        wanted = theirs.encode(TEXTS, prompt_name=prompt)
        np.testing.assert_allclose(made, wanted, atol=1e-5, strict=True)
    given = theirs.tokenizer(TEXTS[2:5], padding=True, return_tensors="np")
    made = ours(input_ids=given["input_ids"], attention_mask=given["attention_mask"])
    np.testing.assert_allclose(made["sentence_embedding"], theirs.encode(TEXTS[2:5]), atol=1e-5)

    (tmp_path / "t.txt").write_bytes("\r\n".join([*TEXTS, ""]).encode("utf-8-sig"))
    assert (
        hloflow(
            "run", tmp_path / "b", "--texts", tmp_path / "t.txt", "--out", tmp_path / "o.npz"
        ).code
        == 0
    )
    saved = np.load(tmp_path / "o.npz")["sentence_embedding"]
    np.testing.assert_allclose(saved, theirs.encode(TEXTS), atol=1e-5)
    with pytest.raises(InputError, match="item 2 is 3, and not a text"):
        ours.run_texts(["a", 3])


@pytest.mark.slow
@pytest.mark.parametrize("segments", [[], ["token_type_ids"]])
def test_pairs_are_scored_as_the_library_does(tmp_path, segments):
    source = with_tokenizer(
        tmp_path / "m", "BertForSequenceClassification", num_labels=1, pad_token_id=0
    )
    core = Tokenizer.from_file(f"{source}/tokenizer.json")
    core.post_processor = processors.BertProcessing(("</s>", 2), ("<s>", 1))
    core.save(f"{source}/tokenizer.json")
    names = ["input_ids", "attention_mask", *segments]
    edit_json(tmp_path / "m" / "tokenizer_config.json", model_input_names=names)
    convert_directly(source, tmp_path / "b", batch="1,4", seq_len="8,20")
    pairs = [(query, text) for query in TEXTS[:2] for text in TEXTS]
    wanted = CrossEncoder(source, device="cpu").predict(pairs, activation_fn=torch.nn.Identity())
    np.testing.assert_allclose(
        load(tmp_path / "b").run_texts(pairs)["logits"][:, 0], wanted, atol=1e-5
    )


@pytest.mark.slow
@pytest.mark.parametrize("length", [16, None])
def test_a_decoder_generates_the_same_at_each_batch_size(tmp_path, length):
    source = tiny_checkpoint(tmp_path / "m", max_position_embeddings=512)
    save_tokenizer(source)
    convert_directly(source, tmp_path / "b", batch="1,3", seq_len=length)
    loaded, prompts = load(tmp_path / "b"), ["a", "bcd", "efghi", "jk"]
    assert loaded.batches == [1, 3]
    alone = ["".join(loaded.generate(prompt, max_new_tokens=5)) for prompt in prompts]
    assert loaded.generate(prompts, max_new_tokens=5) == alone
    ids = np.arange(28).reshape(4, 7)
    rows = [loaded(input_ids=row[None])["logits"][0] for row in ids]
    np.testing.assert_allclose(loaded(input_ids=ids)["logits"], rows, atol=1e-4)


def test_a_file_of_pairs_names_its_faulty_line(tmp_path):
    (file := tmp_path / "t.jsonl").write_text('["a", "b"]\n\n"c"\n')
    assert read_texts(str(file)) == [["a", "b"], "c"]
    file.write_text('"a"\nb\n')
    with pytest.raises(InputError, match="line 2 of"):
        read_texts(str(file))
