import pytest

from hloflow.spec.errors import InputError
from hloflow.tasks.base.text.documents import (
    CALIBRATION,
    EvalText,
    read_eval_text,
    require_separate,
)

WORDS = [f"w{n}" for n in range(300)]
SYSTEM = {"role": "system", "content": " ".join(WORDS)}


def chat(words):
    return [SYSTEM, {"role": "user", "content": " ".join(words)}]


@pytest.mark.parametrize(
    ("calibration", "evaluation"),
    [
        (["hello there"], ["Hello\nthere"]),
        ([" ".join(WORDS[:200])], ["\n".join(WORDS[140:])]),
        (["other", " ".join(WORDS[:9])], [" ".join(WORDS[:9]), "words"]),
        ([" ".join(WORDS)], [" ".join(WORDS[20:40])]),
        ([chat(WORDS[:60])], [" ".join(WORDS)]),
        (["".join(map(chr, range(0x4E00, 0x4F00)))], ["".join(map(chr, range(0x4E80, 0x4F80)))]),
    ],
)
def test_shared_text_is_refused(calibration, evaluation):
    with pytest.raises(InputError, match="share text"):
        require_separate(EvalText(tuple(calibration)), EvalText(tuple(evaluation)))


def test_a_phrase_or_a_system_prompt_may_be_shared_and_the_built_in_texts_share_nothing():
    pairs = [
        (EvalText((" ".join(WORDS[:160]),)), EvalText((" ".join(WORDS[140:]),))),
        (EvalText((chat(WORDS[:20]), "yes")), EvalText((chat(WORDS[20:40]), "yes"))),
        (read_eval_text(None, CALIBRATION), read_eval_text(None)),
    ]
    assert [require_separate(*pair) for pair in pairs] == [None] * 3
