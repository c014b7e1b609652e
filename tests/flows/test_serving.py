import os
import re
import signal
import threading
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit

import psutil
import pytest
from markdown_it import MarkdownIt

from hloflow.flows import artifacts
from hloflow.flows.deployments import deployments
from hloflow.spec.errors import InputError
from hloflow.spec.options import Options
from hloflow.tasks.base.process import progress
from hloflow.tasks.operations import markdown
from hloflow.tasks.operations.batch.outcomes import Outcome
from tests.stack import PATIENCE, Api, Stack, tool, turns_away_strangers

pytestmark = pytest.mark.xdist_group("flows")


def test_example_file_gives_three_deployments_with_schedules_and_described_fields(example):
    jobs = example.with_name("jobs.toml")
    convert, batch, validate = deployments(str(jobs), None, Options(workers=1))
    assert [each.flow_name for each in (convert, batch, validate)] == [
        "convert",
        "batch",
        "validate",
    ]
    (nightly,), (weekly,) = batch.schedules, validate.schedules
    assert (nightly.schedule.cron, nightly.schedule.timezone) == ("0 2 * * *", "Europe/Berlin")
    assert weekly.parameters == {"bundle": f"{jobs.parent.parent}/out/nightly/*"}
    assert (batch.concurrency_limit, convert.parameters) == (1, {"options": {"workers": 1}})
    for deployment in (convert, batch, validate):
        schema = deployment._parameter_openapi_schema
        fields = {
            **schema.properties,
            **schema.definitions.get("Options", {}).get("properties", {}),
        }
        assert all(field["description"] for field in fields.values())


@pytest.mark.parametrize(
    ("schedule", "said"),
    [
        ('cron = "0 2 * *"', "schedule 1: cron can't be"),
        ('cron = "61 2 * *"', "schedule 1: cron can't be"),
        ('cron = "61 2 * * *"', "schedule 1: cron can't be"),
        ('cron = "0 2 * * *"\ntimezone = "Europe/Berlim"', "Did you mean Europe/Berlin"),
    ],
)
@pytest.mark.parametrize("words", [["batch"], ["serve", "--port", 0]], ids=["batch", "serve"])
def test_bad_schedule_is_refused_before_anything_starts(words, schedule, said, hloflow, tmp_path):
    job = '[[job]]\nsource = "a*"\ndest = "b"'
    (tmp_path / "j.toml").write_text(f"{job}\n[schedule]\n{schedule}")
    refused = hloflow(*words, tmp_path / "j.toml")
    assert refused.code == 2 and said in refused.err


def test_schedule_passes_no_executables_to_its_validations(example, tmp_path):
    text = example.with_name("jobs.toml").read_text()
    (tmp_path / "j.toml").write_text(f"{text}no_executables = true")
    (weekly,) = deployments(str(tmp_path / "j.toml"), None, Options())[2].schedules
    assert weekly.parameters["no_executables"] is True


def test_schedule_asks_for_the_signature_of_the_jobs_unless_it_has_a_key(keys, tmp_path):
    def asked(more):
        job = f'[[job]]\nsource = "a*"\ndest = "b/{{name}}"\nsign = "{keys["ours"].private}"'
        schedule = '[[schedule]]\ncron = "0 2 * * *"\nvalidate = "b/*"'
        (tmp_path / "j.toml").write_text(f"{job}\n{schedule}\n{more}")
        (weekly,) = deployments(str(tmp_path / "j.toml"), None, Options())[2].schedules
        return {name: value for name, value in weekly.parameters.items() if name != "bundle"}

    assert asked("") == {"signed_by_jobs": str(tmp_path / "j.toml")}
    assert asked(f'key = "{keys["theirs"].public}"') == {"key": str(keys["theirs"].public)}
    assert asked("key = false") == {}
    with pytest.raises(InputError, match=r"schedule 1: the public key .*absent\.pub isn't a file"):
        asked('key = "absent.pub"')


def test_runs_of_a_batch_share_one_rate_of_progress_updates(monkeypatch):
    monkeypatch.setattr(artifacts, "_last_turn", 0.0)
    monkeypatch.setattr(artifacts, "time", SimpleNamespace(monotonic=lambda: 100.0))
    assert [artifacts._seconds_to_turn() for _ in range(32)] == list(range(2, 66, 2))


def test_jobs_table_is_narrow_and_the_whole_paths_follow_it():
    source, dest = (f"s3://bucket/{kind * 80}/checkpoint-900" for kind in "sd")
    failed = Outcome(source=source, dest=dest, status="failed", detail="why " * 50, exit_code=2)
    page = MarkdownIt().enable("table").render(markdown.of_batch([failed]))
    assert sum(map(len, re.findall(r"<td>(.*)</td>", page))) < 64
    assert all(words in page for words in (source, dest, failed.detail.strip()))


def test_progress_artifact_says_in_words_how_far_its_step_is(monkeypatch):
    posted, seen = [], threading.Event()

    def post(*given, description):
        posted.append((given[-1], description.replace("\\", "")))
        if "layers" in description:
            seen.set()
        return "its id"

    monkeypatch.setattr(artifacts, "watched", lambda: True)
    monkeypatch.setattr(artifacts, "_last_turn", 0.0)
    monkeypatch.setattr(artifacts, "_UPDATE_SECONDS", 0.01)
    for name in ("create_progress_artifact", "update_progress_artifact"):
        monkeypatch.setattr(artifacts.artifacts, name, post)
    with artifacts.progress_bars(), progress.aside("compare", total=9):
        progress.report("validate", total=8, unit="stage checks")
        progress.report("validate", 2)
        progress.report("validate", doing="at layers.1")
        assert seen.wait(PATIENCE)
    assert posted[-2:] == [
        (25, "validate: 2 of 8 stage checks, at layers.1"),
        (100, "validate: 8 of 8 stage checks"),
    ]


def test_names_in_an_artifact_stay_text():
    name = "![x](http://127.0.0.1/x) <img src=x> | `a` **b**\n# c"
    page = MarkdownIt().enable("table").render(markdown.table(["name"], [[name]]))
    assert set(re.findall(r"<(\w+)", page)) == {"table", "thead", "tbody", "tr", "th", "td"}
    assert "![x](http://127.0.0.1/x) &lt;img src=x&gt; | `a` **b** # c" in page


@pytest.mark.slow
def test_conversion_started_from_the_form_shows_its_validation_table(command, example, tmp_path):
    """HLOFLOW_SCREENSHOT names a file for the picture in the docs."""
    playwright, chromium = pytest.importorskip("playwright.sync_api"), tool("chromium")
    (tmp_path / "mlp.mlir").write_text(example.read_text())
    with Stack(tmp_path) as stack, playwright.sync_playwright() as driver:
        serving = stack.start("serve", *command, "serve", "--port", 0, "--workers", 1)
        ui = stack.until(lambda: re.search(r"Serving at (\S+)", stack.log("serve")))[1]
        assert ui.startswith("http://127.0.0.1:")
        kept = Path(stack.until(lambda: re.search(r"password in (.+)", stack.log("serve")))[1])
        password = kept.read_text().strip()
        assert kept.stat().st_mode & 0o777 == 0o600 and turns_away_strangers(urlsplit(ui).port)
        family = psutil.Process(serving.pid).children(recursive=True)
        assert password not in str([stack.log("serve"), *(each.cmdline() for each in family)])
        api, elsewhere = Api(f"{ui}/api", tuple(password.split(":"))), []
        for headers in ({"Origin": "http://other.test"}, {"Host": "other.test"}):
            assert api.http.post("/flows/count", headers=headers).status_code == 403
        # Chromium's own look-ups of its maker's hosts go nowhere.
        offline = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--disable-quic"]
        browser = driver.chromium.launch(executable_path=chromium, args=offline)
        page = browser.new_page(viewport={"width": 1280, "height": 860})
        page.set_default_timeout(180_000)
        local = (ui, f"blob:{ui}", "data:")
        page.on("request", lambda r: r.url.startswith(local) or elsewhere.append(r.url))

        page.goto(ui)
        page.locator("input[type=password]").fill(password)
        page.get_by_role("button", name="Login").click()
        page.get_by_role("link", name="Deployments").first.wait_for()
        page.goto(f"{ui}/v2/deployments/deployment/{api.deployment('convert/hloflow')['id']}/run")
        submit, dest = page.get_by_role("button", name="Submit"), page.get_by_label("dest").first
        page.get_by_text("What to compile for").wait_for()
        assert not page.get_by_text("The most tokens that a").count()
        page.get_by_text("All options").click()
        for words in (
            "The most tokens that a",
            "Store the matmul weights",
            "the mean KL divergence",
        ):
            page.get_by_text(words).wait_for()
        page.get_by_text("Usual options").click()
        page.get_by_label("source").first.fill("mlp.mlir")
        dest.fill("out/mlp")
        dest.press("Enter")
        submit.click()
        (run,) = stack.until(lambda: api.post("/flow_runs/filter"))
        assert stack.until(lambda: api.ended(run["id"]))["type"] == "COMPLETED", api.logs(run["id"])
        assert (tmp_path / "out/mlp/manifest.json").exists()

        page.goto(f"{ui}/v2/runs/flow-run/{run['id']}?tab=Artifacts")
        verdict = f"{tmp_path}/out/mlp is published; validation passed"
        stack.until(lambda: verdict in api.logs(run["id"]).splitlines()[-1])
        first = page.get_by_role("tabpanel").locator("a[href*='/artifact']").first
        first.get_by_text(verdict).wait_for()
        first.click()
        page.get_by_role("link", name="See the validation report").click()
        page.get_by_role("heading", name="Validation passed").wait_for()
        page.get_by_role("cell", name="passed").nth(5).wait_for()
        if picture := os.environ.get("HLOFLOW_SCREENSHOT"):
            page.screenshot(path=picture)
        browser.close()
        assert not elsewhere
        serving.send_signal(signal.SIGTERM)
        assert serving.wait(PATIENCE) == 0 and "Traceback" not in stack.log("serve")
        assert not kept.exists()


@pytest.mark.parametrize("entry", ["conversion.convert", "batching.batch", "validation.validate"])
def test_entry_points_that_the_first_release_registered_still_load(entry):
    from prefect.flows import load_flow_from_entrypoint

    assert load_flow_from_entrypoint(f"hloflow.flows.{entry}").name == entry.partition(".")[2]
