import numpy as np
import pytest

from hloflow.spec import dtypes
from hloflow.spec.errors import InputError
from hloflow.storage.tensors.lazy import InlineTensor
from hloflow.tasks.sources.transform.cast import cast


def test_cast_rounds_to_nearest_and_keeps_what_was_not_finite():
    values = np.array([1 + 2**-11, 1 + 3 * 2**-11, 65504, np.inf, np.nan], "float32")
    back = cast(InlineTensor.of(values), "float16", "w").read()
    np.testing.assert_array_equal(back, np.array([1, 1 + 2**-9, 65504, np.inf, np.nan], "float16"))


@pytest.mark.parametrize("source", ["float32", "bfloat16"])
def test_cast_that_overflows_names_the_tensor(source):
    values = InlineTensor.of(np.array([1, -70000]).astype(dtypes.named(source).numpy))
    with pytest.raises(InputError, match=r"layer\.w holds -70\d+, which overflows float16"):
        cast(values, "float16", "layer.w").read()
