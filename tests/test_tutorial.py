"""docs/tutorial.md as it stands, and then its schedule, its webhook and its pages."""

import json
import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from tests.paths import ROOT, TUTORIAL
from tests.stack import Api, Stack, free_port, tool

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("flows")]

OFFLINE = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--disable-quic"]


@pytest.fixture
def webhook():
    heard = []

    class Hook(BaseHTTPRequestHandler):
        def do_POST(self):
            heard.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(204)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Hook) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/", heard
        server.shutdown()


def follow(stack):
    """Do as each block says, and give all that was printed."""
    printed, page = "", TUTORIAL.read_text().replace("8000", str(free_port()))
    for language, text in re.findall(r"(?ms)^```(\w+)\n(.*?)^```", page):
        if language == "toml":
            (stack.folder / "jobs.toml").write_text(text)
        elif text.startswith("hloflow serve"):
            stack.start("serve", *text.split(), "--port", 0)
        elif "hloflow endpoint" in text:
            stack.start("endpoint", "bash", "-ec", text)
            stack.until(lambda: "Serving" in stack.log("endpoint"))
        elif "sleep 5" in text:  # A busy machine may need longer.
            (before, after), switches = text.split("sleep 5"), stack.log("endpoint").count("Now")
            printed += stack.run("bash", "-ec", before).stdout
            stack.until(lambda seen=switches: stack.log("endpoint").count("Now") > seen)
            printed += stack.run("bash", "-ec", after, no_proxy="*").stdout
        else:
            printed += stack.run("bash", "-ec", text, no_proxy="*").stdout
    return printed


@pytest.fixture(scope="module")
def followed(tmp_path_factory):
    """The tutorial's processes, what it printed, and the address that it serves at."""
    folder = shutil.copytree(ROOT / "examples/nightly", tmp_path_factory.mktemp("tutorial") / "n")
    with Stack(folder) as stack:
        printed = follow(stack)
        ui = stack.until(lambda: re.search(r"Serving at (\S+)", stack.log("serve")))[1]
        yield stack, printed, ui


def test_tutorial_runs_as_it_is_shown(followed):
    _, printed, _ = followed
    assert "exit 5" in printed and len(re.findall(r'"completion_tokens": 24', printed)) == 2
    assert re.findall(r'"(?:model|bundle)": "checkpoint-(\d+)', printed) == ["40", "20", "40"]
    assert "prod now points to checkpoint-20, after checkpoint-40" in printed


def test_its_schedule_promotes_refuses_and_tells_a_webhook(followed, webhook):
    (stack, _, ui), (url, heard) = followed, webhook
    folder = stack.folder
    kept = stack.until(lambda: re.search(r"password in (.+)", stack.log("serve")))[1]
    password = Path(kept).read_text().strip()
    server = {"PREFECT_API_URL": f"{ui}/api", "PREFECT_API_AUTH_STRING": password}
    stack.run("python", "notify.py", url, **server)
    shutil.rmtree(folder / "runs/run-7/checkpoint-60")
    shutil.copytree(folder / "runs/run-7/checkpoint-40", folder / "runs/run-7/checkpoint-80")
    stack.run("python", "train.py", "runs/run-7", "--learning-rate", 3)
    api = Api(f"{ui}/api", tuple(password.split(":")))
    deployment = api.deployment("batch/jobs")
    assert deployment["schedules"][0]["schedule"]["cron"] == "0 2 * * *"
    night = api.post(f"/deployments/{deployment['id']}/create_flow_run")
    assert stack.until(lambda: api.ended(night["id"]))["type"] == "FAILED"
    stack.until(lambda: len(heard) == 2)
    stack.run("hloflow", "promote", "--undo", "bundles/run-7/prod", **server)
    stack.until(lambda: len(heard) == 3)
    bundles = f"{folder}/bundles/run-7/checkpoint-"
    assert {(each["event"], each["bundle"]) for each in heard} == {
        ("hloflow.promotion.succeeded", f"{bundles}80"),
        ("hloflow.promotion.refused", f"{bundles}100"),
        ("hloflow.promotion.succeeded", f"{bundles}40"),
    }
    assert any("perplexity" in each["text"] for each in heard)
    require_pages_fit_a_phone(folder / "bundles.html", f"{bundles}80/reports/report.html")


def require_pages_fit_a_phone(*pages):
    playwright, chromium = pytest.importorskip("playwright.sync_api"), tool("chromium")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium, args=OFFLINE)
        page = browser.new_page(viewport={"width": 390, "height": 800})
        for path in pages:
            page.goto(Path(path).as_uri())
            labels = [each.bounding_box() for each in page.locator("svg text:visible").all()]
            assert labels and all(box["height"] >= 12 and box["x"] >= 0 for box in labels)
            assert all(
                box["height"] < 40
                for th in page.locator("th:visible").all()
                if (box := th.bounding_box())
            )
            assert page.evaluate("document.documentElement.scrollWidth") == 390
        assert re.search(r"The worst stage is \S+ of ", page.inner_text("body"))
        browser.close()
