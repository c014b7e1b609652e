import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hloflow.spec.errors import InputError
from hloflow.spec.job_file import parse_job_file
from hloflow.spec.options import Options

JOB = '[[job]]\nsource = "a"\ndest = "b"\n'


def parse(text, **overrides):
    return parse_job_file(text if isinstance(text, bytes) else text.encode(), "f.toml", overrides)


def test_job_wins_over_defaults_and_overrides_win_over_both():
    text = f"[defaults]\nseq_len = 8\nbatch = 2\nworkers = 3\n{JOB}seq_len = 16\n{JOB}"
    parsed = parse(text, workers=1)
    assert [(job.options.seq_len, job.options.batch) for job in parsed.jobs] == [(16, 2), (8, 2)]
    assert parsed.cluster == Options(workers=1)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_byte_order_marks_and_line_ends_change_nothing(encoding, newline):
    text = JOB.replace('"a"', '"größe"').replace("\n", newline)
    assert parse(text.encode(encoding)).jobs[0].source == "größe"


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (JOB + "seq-len = 4", ["job 1", "seq-len", "Did you mean seq_len?"]),
        (JOB + JOB.replace("source", "sorce"), ["job 2", "sorce", "Did you mean source?"]),
        ("[defaults]\ntargets = []\n" + JOB, ["[defaults]", "Did you mean target?"]),
        (JOB.replace("job", "jobs"), ["jobs", "Did you mean job?"]),
        ("seq_len = 4\n" + JOB, ["seq_len is outside any table"]),
        (JOB + 'input_shape = ["x=1x2", "x=2x2"]', ["input_shape gives x twice"]),
        (JOB + 'label = "a=1"\nlabels = { a = "2" }', ["label gives a twice"]),
        (JOB + "seq_len = 0", ["seq_len can't be 0"]),
        (JOB + "stages = true", ["stages can't be true"]),
        (JOB + 'store = "zar"', ["store can't be zar", "'zarr'"]),
        ('[[job]]\nsource = "a"', ["dest is missing"]),
        (JOB.replace('"b"', '"{nam}"'), ["{nam}", "Did you mean {name}?"]),
        (JOB.replace('"a"', '"runs\\model"'), ["line 2", "Write /"]),
        (JOB.replace('"a"', '"runs\\new"'), ["source has a control character", "Write /"]),
        (JOB + "workers = 1\n" + JOB + "workers = 2", ["job 2", "share one cluster"]),
        (JOB + 'cron = "* * * * *"', ["[[schedule]]"]),
        (JOB + '[schedule]\ncron = "* * * * *"\ntime_zone = "UTC"', ["Did you mean timezone?"]),
        (JOB.replace('"a"', "'models\\*.mlir'"), ["source has a backslash", "Write /"]),
        (JOB.replace('"b"', "'out\\{name}'"), ["dest has a backslash"]),
        (JOB.replace('"a"', '"C:/runs/*"'), ["Windows drive"]),
        (JOB.replace('"a"', '"%USERPROFILE%/*"'), ["like $HOME"]),
        (JOB.replace('"a"', '"$UNSET_/*"'), ["source uses $UNSET_, which isn't set"]),
        (JOB.replace('"b"', '"out/$HF_TOKEN"'), ["named like a secret"]),
        (JOB.replace('"a"', '"$(pwd)/*"'), ["a shell command"]),
        (JOB.replace('"a"', '"${A:-b}/*"'), ["a shell expression"]),
        (JOB.replace('"a"', '"runs/{a,b}/*"'), ["list in braces"]),
        (JOB.replace('"a"', '"s3:/bucket/*"'), ["one slash"]),
        (JOB.replace('"a"', '"*.mlir "'), ["a space at its start or end"]),
        (JOB.replace('"a"', "'\"runs/*\"'"), ["second pair of quotes"]),
        (JOB.replace('"a"', '"~runs/*"'), ["no such user"]),
        (JOB + '[schedule]\ncron = "@daily"\nno_executables = true', ["schedule that validates"]),
        (JOB + '[schedule]\ncron = "@daily"\nno_executables = "no"', ["true or false"]),
        ("", ["has no jobs"]),
        (JOB.encode() + b"# gr\xf6\xdfe", ["line 4", "UTF-8"]),
    ],
)
def test_mistake_is_reported_with_its_place_and_the_fix(text, said):
    with pytest.raises(InputError) as refusal:
        parse(text)
    assert all(part in str(refusal.value) for part in ["f.toml", *said]), refusal.value


def test_variables_are_filled_in_every_path(monkeypatch):
    monkeypatch.setenv("ROOT", "/data")
    parsed = parse(
        """
        [[job]]
        source = "$ROOT/runs/*"
        dest = "${ROOT}/$$5/{name}"
        inputs = "$ROOT/{stem}.npz"
        export = {to = "orbax", dest = "$ROOT/orbax"}
        [[schedule]]
        cron = "@daily"
        validate = "$ROOT/out/*"
        """
    )
    (job,), (schedule,) = parsed.jobs, parsed.schedules
    assert (job.source, job.dest) == ("/data/runs/*", "/data/$5/{name}")
    assert (job.options.inputs, job.exports[0].dest) == ("/data/{stem}.npz", "/data/orbax")
    assert schedule.validate == "/data/out/*"


KEYS = st.sampled_from([*Options.model_fields, "source", "dest", "cron", "validate", "job", "x"])
WORDS = st.sampled_from(["cpu", "4GiB", "x=2x3", "{name}", "{", "bf16", "", "a=b", "1e999"])
SCALARS = st.integers() | st.booleans() | st.text(max_size=8) | WORDS
VALUES = (SCALARS | st.lists(SCALARS, max_size=2)).map(json.dumps) | st.sampled_from(
    ["nan", "inf", "1.5", "{a = 1}", "[{a = 1}]", "2020-01-01"]
)
LINES = st.builds("{} = {}".format, KEYS, VALUES) | st.sampled_from(
    ["[defaults]", "[[defaults]]", "[job]", "[[job]]", "[[schedule]]", "[job.source]", JOB]
)


@settings(max_examples=300)
@given(st.lists(LINES, max_size=4).map(lambda lines: JOB + "\n".join(lines)) | st.binary())
def test_any_file_gives_whole_jobs_or_one_of_our_errors(text):
    try:
        parsed = parse(text)
    except InputError as refusal:
        assert "f.toml" in str(refusal)
    else:
        assert parsed.jobs and all(job.source and job.dest for job in parsed.jobs)
