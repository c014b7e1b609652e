import itertools
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from hloflow.runtime import load
from hloflow.spec.errors import InputError, IntegrityError
from hloflow.spec.options import Options
from hloflow.storage.bundle import ledger
from hloflow.storage.bundle.reader import Bundle
from hloflow.tasks.operations.series import baseline, promotion
from tests.pipeline import convert_directly, job_for
from tests.series import dying_at, everywhere, quality

GATED = {"baseline": "prod", "eval_text": "t"}


def stored(url, text):
    return Bundle.open(url).manifest.quality


def by_job(dest, names=("prod",), **options):
    asked = Options(promote=list(names), **options)
    made = promotion.promote_job(dest, asked, stored)
    return [each.status for each in made]


@everywhere
def test_name_moves_forward_and_goes_back_only_when_asked(shelf, hloflow):
    early, late = shelf.add(900), shelf.add(1000)
    assert hloflow("promote", early, "prod").code == hloflow("promote", late, "prod").code == 0
    refused = hloflow("promote", early, "prod")
    assert refused.code == 2 and "--allow-older" in refused.err and by_job(early) == ["older"]
    assert shelf.at("prod") == "checkpoint-1000"
    assert hloflow("promote", "--undo", shelf / "prod", "--json").json["bundle"] == early
    assert "no earlier move" in hloflow("promote", "--undo", shelf / "prod").err
    assert hloflow("promote", "--remove", shelf / "prod").code == 0
    assert hloflow("verify", shelf / "prod").code == 2 and len(shelf.names()) == 2


def test_whatever_takes_a_bundle_takes_a_name(shelf, hloflow, tmp_path, example):
    bundle, prod = shelf.add(1), shelf / "prod"
    promotion.promote(bundle, "prod")
    np.savez(tmp_path / "in.npz", arg0=np.ones((2, 16), "float32"))
    for words in (
        ["inspect"],
        ["verify"],
        ["validate"],
        ["list"],
        ["diff", bundle],
        ["promote", "latest"],
        ["run", "--inputs", tmp_path / "in.npz", "--out", tmp_path / "out.npz"],
        ["export", tmp_path / "e.mlir", "--to", "stablehlo"],
    ):
        assert hloflow(words[0], prod, *words[1:]).code == 0, words
    assert load(f"{prod}/").bundle.root == job_for(prod).source == bundle
    assert "Did you mean prod?" in hloflow("verify", shelf / "prdo").err
    assert "is a name" in hloflow("convert", example, prod, "--overwrite").err


@everywhere
def test_two_schedulers_that_promote_at_once_leave_the_newer_step(shelf, monkeypatch):
    bundles, write = [shelf.add(100), shelf.add(200)], ledger.files.write_if_absent
    for round_, first in enumerate(bundles):
        met, won, name = threading.Barrier(2), threading.Event(), f"name{round_}"

        def in_turn(url, data, met=met, won=won, first=first):
            """Both have read the ledger before either writes."""
            if not won.is_set():
                met.wait(30)
                assert threading.current_thread().name == first or won.wait(30)
            write(url, data)
            won.set()

        def schedule(dest, name=name):
            threading.current_thread().name = dest
            return by_job(dest, [name])

        monkeypatch.setattr(ledger.files, "write_if_absent", in_turn)
        with ThreadPoolExecutor(2) as pool:
            statuses = list(pool.map(schedule, bundles))
        assert statuses == [["older" if round_ else "promoted"], ["promoted"]]
        assert shelf.at(name) == "checkpoint-200"


def test_killed_job_has_moved_all_its_names_or_none(shelf):
    by_job(shelf.add(1), ["latest", "prod"])
    dest, seen = shelf.add(2), set()
    for count in itertools.count():
        try:
            with dying_at(count, dest):
                by_job(dest, ["latest", "prod"])
            break
        except KeyboardInterrupt:
            seen.add((shelf.at("latest"), shelf.at("prod")))
    assert seen == {("checkpoint-1", "checkpoint-1"), ("checkpoint-2", "checkpoint-2")}


def test_gate_refuses_what_is_worse_by_more_than_the_share_and_only_once(shelf, hloflow):
    assert by_job(shelf.add(1, loss=1.2), **GATED) == ["promoted"]
    assert by_job(bad := shelf.add(2, loss=11.7), ["latest", "prod"], **GATED) == ["refused"] * 2
    assert by_job(bad, **GATED) == ["held"] and not promotion.is_due(bad, Options(promote="prod"))
    assert by_job(shelf.add(3, loss=1.2 + np.log(1.051)), **GATED) == ["refused"]
    assert by_job(shelf.add(4, loss=1.2 + np.log(1.049)), **GATED) == ["promoted"]
    assert by_job(shelf.add(5, loss=1.4), max_regression=0.2, **GATED) == ["promoted"]
    assert "not for prod" in hloflow("list", shelf.root).out


def test_gate_compares_whole_texts_where_tokenizers_differ():
    assert baseline.regression(quality(1, tokens=200), quality(2, tokens=100)) == 0


def test_gate_measures_both_sides_in_the_shorter_window(shelf):
    def measure(url, text, window=None):
        window = window or (512 if url.endswith("2") else 128)
        return quality({128: 2, 512: 1}[window] + 0.5 * url.endswith("2")).replace(window=window)

    by_job(shelf.add(1))
    [decided] = promotion.promote_job(shelf.add(2), Options(promote="prod", **GATED), measure)
    assert decided.status == "refused"


def test_refusal_is_remembered_for_a_name_that_does_not_exist_yet(shelf):
    options = {"baseline": shelf.add("golden", loss=1), "eval_text": "t"}
    bad = shelf.add(1, loss=9)
    assert [by_job(bad, **options) for _ in range(2)] == [["refused"], ["held"]]


def test_job_makes_no_name_behind_a_link(shelf):
    os.symlink(shelf.add(1), shelf / "prod")
    with pytest.raises(InputError, match="can't be a name here"):
        by_job(shelf.add(2))


def test_mistyped_baseline_does_not_open_the_gate(shelf):
    with pytest.raises(InputError, match="Did you mean prod"):
        by_job(shelf.add(1, loss=9), baseline="prdo", eval_text="t")


@pytest.mark.parametrize("how", ["undo", "by hand"])
def test_next_night_does_not_take_back_a_rollback(shelf, how):
    bundles = [shelf.add(step) for step in (1, 2, 3)]
    assert by_job(bundles[0]) == by_job(bundles[2]) == ["promoted"]
    promotion.undo(shelf / "prod") if how == "undo" else promotion.promote(bundles[0], "prod", True)
    assert [by_job(each) for each in bundles] == [["unchanged"], ["held"], ["held"]]
    assert by_job(shelf.add(4)) == ["promoted"]


def test_only_a_whole_bundle_that_passed_gets_a_name(shelf, hloflow, mlp_bundle):
    skipped = Bundle.open(mlp_bundle).manifest.validation.replace(status="skipped")
    assert "without validation" in hloflow("promote", shelf.add(1, validation=skipped), "prod").err
    os.remove(f"{shelf.add(2)}/reports/report.html")
    assert hloflow("promote", shelf / "checkpoint-2", "prod").code == 3
    for name in ("checkpoint-1", "../prod", ".hidden", "a b"):
        assert hloflow("promote", shelf.add(3), name).code == 2
    assert not ledger.read(shelf.root).names


def test_overwrite_cannot_put_other_weights_behind_a_name(shelf, example):
    promotion.promote(dest := shelf.add(1), "prod")
    before = Bundle.open(dest).manifest
    with pytest.raises(InputError, match="the name prod points to"):
        convert_directly(example, dest, overwrite=True, min_lift_bytes=1 << 20)
    assert Bundle.open(dest).manifest == before
    assert convert_directly(example, dest, overwrite=True, store="zarr").store == "zarr"


@everywhere
def test_name_does_not_serve_another_bundle_at_its_path(shelf, hloflow, mlp_bundle):
    promotion.promote(dest := shelf.add(1), "prod")
    weights = Bundle.open(mlp_bundle).manifest.weights
    shelf.add(1, weights={name: w.replace(checksum="0" * 32) for name, w in weights.items()})
    for command in ("verify", "inspect", "list", "plan"):
        refused = hloflow(command, shelf / "prod")
        assert refused.code == 3 and "has other weights" in refused.err, command
    assert hloflow("list", shelf.root, "--json").json["bundles"][0]["names"] == []
    assert promotion.is_due(dest, Options(promote="prod"))
    for job in (lambda: by_job(dest), lambda: by_job(shelf.add(2, loss=1), **GATED)):
        with pytest.raises(IntegrityError, match="has other weights"):
            job()
    assert promotion.promote(dest, "prod").status == "promoted"
    assert shelf.at("prod") == "checkpoint-1"


def test_promoting_a_link_names_the_bundle_behind_it(shelf, mlp_bundle):
    os.symlink(shelf.add(1), link := shelf / "best")
    promotion.promote(link, "prod")
    os.remove(link)
    os.symlink(mlp_bundle, link)
    assert shelf.at("prod") == "checkpoint-1"
    with pytest.raises(InputError, match="a link to another folder"):
        promotion.promote(link, "prod")
