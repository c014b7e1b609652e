import pytest

from hloflow.runtime.targets.target import find_target
from hloflow.spec.errors import DoesNotFitError, InputError, ValidationError
from hloflow.spec.options import Options
from hloflow.spec.report import Report
from hloflow.storage.bundle.reader import Bundle
from hloflow.tasks.steps.dest.draft import Draft
from hloflow.tasks.steps.validate import devices
from tests.pipeline import convert_directly

BOTH = ["cpu", "cuda:h100", "tpu:v5e"]


def test_a_target_goes_to_a_worker_only_if_it_has_devices_enough_for_a_stage():
    offered = {"cuda:h100": 8, "tpu:v5e": 1, "cuda:a100": 8}
    assert devices.choose_devices(Options(target=BOTH), 2, offered) == {"cuda:h100": 8}
    with pytest.raises(DoesNotFitError, match="2 devices of tpu:v5e"):
        devices.choose_devices(Options(target=BOTH, require_device=True), 2, offered)
    with pytest.raises(InputError, match="--no-validate"):
        devices.choose_devices(Options(require_device=True, no_validate=True), 1, offered)


def test_machine_with_no_device_files_starts_no_probe(monkeypatch):
    monkeypatch.setattr(devices, "may_have_accelerator", lambda: False)
    monkeypatch.delattr(devices.child, "call")
    assert devices.devices_here(find_target("tpu:v4")) == 0


def test_target_counts_as_run_only_once_its_stored_executables_did(example, tmp_path):
    """The CPU stands in for the device."""
    convert_directly(example, tmp_path / "b")
    bundle, required = Bundle.open(tmp_path / "b"), Options(require_device=True)
    report = Report.model_validate_json(bundle.read("reports/validation.json"))
    draft = Draft(bundle).judged(report.replace(executables_run=()))
    with pytest.raises(ValidationError, match="didn't run on its device"):
        devices.with_devices(draft, [], required)
    ran = devices.validate_on_device("cpu", draft)
    merged = devices.with_devices(draft, [ran], required).report
    assert set(merged.executables_run) == {each.path for each in bundle.manifest.executables}
