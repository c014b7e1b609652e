import pytest
from hypothesis import given
from hypothesis import strategies as st

from hloflow.spec.errors import InputError
from hloflow.spec.job_file import parse_job_file
from hloflow.spec.series import series_of, step_in


@pytest.mark.parametrize(
    ("name", "step"),
    [
        *(("checkpoint-900", 900), ("global_step900", 900), ("iter_0000900", 900), ("900", 900)),
        *(("run-7-checkpoint-900", 900), ("epoch=3-step=900.ckpt", 900), ("checkpoint-0", 0)),
        *(("llama-2-7b", None), ("gpt2", None), ("jupiter-9", None), ("checkpoint-final", None)),
    ],
)
def test_step_is_read_only_from_a_name_that_calls_it_one(name, step):
    assert step_in(name) == step


@given(st.integers(0, 99), st.integers(0, 10**9), st.integers(0, 10**9))
def test_a_series_is_one_run_whatever_its_steps(run, one, other):
    series = [series_of(f"run-{run}-checkpoint-{step:04}", step)[0] for step in (one, other)]
    assert series[0] == series[1] != series_of(f"run-{run + 1}-checkpoint-{one}", one)[0]


@pytest.mark.parametrize(
    ("name", "series"),
    [
        ("checkpoint-2026-12-30", ("checkpoint-*", (20261230,))),
        ("2026-12-30-step-900", ("*-step-*", (20261230, 900))),
        ("night_20261230_0200", ("night_*", (202612300200,))),
        ("epoch-3", ("epoch-*", (3,))),
        ("llama-2-7b", ("llama-2-7b", ())),
    ],
)
def test_only_what_counts_up_is_taken_out_of_a_name(name, series):
    assert series_of(name, step_in(name)) == series


def job(text, defaults=""):
    whole = f"[defaults]\n{defaults}\n[[job]]\nsource = 'a'\ndest = 'b'\n{text}"
    return parse_job_file(whole.encode(), "jobs.toml").jobs[0].options


def test_labels_of_a_job_add_to_the_defaults():
    options = job("label = ['b=x=y', 'c=']", "labels = { a = 7, b = 'old', d = true }")
    assert options.labels == {"a": "7", "b": "x=y", "c": "", "d": "true"}


def test_share_may_be_a_percentage():
    gated = "promote = 'prod'\nbaseline = 'prod'\neval_text = 't'\n"
    assert job(f"{gated}max_regression = '2.5%'").max_regression == 0.025


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("promote = 'prod'\nbaseline = 'prod'", "job 1: baseline needs eval_text"),
        ("eval_text = 't'\nbaseline = 'prod'", "baseline needs promote"),
        ("promote = 'prod'\nmax_regression = 0.1", "max_regression needs baseline"),
        ("promote = 'prod'\nno_validate = true", "promote can't go with no_validate"),
        ("promote = '../prod'", "a name has up to 64"),
        ("keep = 0", "keep can't be 0"),
        ("label = 'team'", "KEY=VALUE"),
        ("labels = { version = 1.10 }", "in quotes"),
        ("labels = { api_key = 'abc' }", "looks like a secret"),
    ],
)
def test_mistake_is_named_before_anything_runs(text, said):
    with pytest.raises(InputError, match=said):
        job(text)
