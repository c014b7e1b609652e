"""lm-evaluation-harness, from its own environment, scores the endpoint as it does the source."""

import json

import pytest

from tests.runtime.endpoint.running import KEY, running
from tests.stack import Stack, tool

TASK = """
task: local
dataset_path: json
dataset_kwargs: {data_files: {test: questions.jsonl}}
test_split: test
output_type: multiple_choice
doc_to_text: "{{question}} is"
doc_to_choice: "{{choices}}"
doc_to_target: answer
metric_list: [{metric: acc}]
"""


@pytest.mark.slow
def test_local_completions_gives_transformers_score(chat_source, chat_bundle, tmp_path):
    harness = tool("lm_eval")
    (tmp_path / "local.yaml").write_text(TASK)
    rows = (
        {"question": f"{n}+{n}", "choices": [str(2 * n + d) for d in (0, 1, 7)], "answer": n % 3}
        for n in range(5, 45)
    )
    (tmp_path / "questions.jsonl").write_text("\n".join(map(json.dumps, rows)))
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path), "no_proxy": "*"}
    stack = Stack(tmp_path, OPENAI_API_KEY=KEY, **offline)

    def scored(kind, arguments):
        words = "--model", kind, "--model_args", arguments, "--tasks", "local", "--device", "cpu"
        more = "--include_path", ".", "--batch_size", 8, "--output_path", kind, "--log_samples"
        stack.run(harness, *words, *more)
        [results], [samples] = (
            list((tmp_path / kind).rglob(f"{n}_*")) for n in ("results", "samples")
        )
        answers = (json.loads(line)["filtered_resps"] for line in samples.read_text().splitlines())
        score = json.loads(results.read_text())["results"]["local"]["acc,none"]
        return score, [float(value) for each in answers for value, _ in each]

    with running(chat_bundle) as made:
        ours = scored("local-completions", f"model={chat_source},base_url={made.url}/completions")
    theirs = scored("hf", f"pretrained={chat_source}")
    assert ours[0] == theirs[0] and ours[1] == pytest.approx(theirs[1], abs=1e-3)
