"""A tiny tokenizer, saved by transformers itself."""

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{% endfor %}>"


def save_tokenizer(folder, template=TEMPLATE):
    """A token for each of some bytes, so that `é` takes two."""
    alphabet = ["<unk>", "<s>", "</s>", *"ĠÃ©", *map(chr, range(33, 123))]
    core = Tokenizer(models.BPE({c: i for i, c in enumerate(alphabet)}, [], unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=template
    ).save_pretrained(folder)
