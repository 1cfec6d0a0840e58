"""report.html in headless Chromium."""

import shutil

import pytest
from playwright.sync_api import sync_playwright

from ray_smooth import smooth
from tests import stages
from tests.test_checkpoints import edited
from tests.test_corpus import lines
from tests.test_experts import shun

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("in_process")]

HOSTILE = "<script>document.title='ran'<!-- $x^$ <img src=x onerror=alert(1)>"


def test_the_report_draws_its_plots_offline_and_keeps_a_hostile_path_as_text(checkpoint, tmp_path):
    model = edited(checkpoint("hy_v3"), tmp_path / HOSTILE, shun)
    (tmp_path / "held.jsonl").write_text(lines([{"text": f"{n} {HOSTILE}"} for n in range(2)]))
    judged = {"evaluate.samples": 2, "evaluate.path": tmp_path / "held.jsonl"}
    judged |= {"evaluate.sensitivity": True, "evaluate.quote": True}
    judged |= {"quant.ignore": ["layers.0.mlp"]}
    result = smooth(model, tmp_path / "out", settings=stages.SMALL | judged)
    report, events = (tmp_path / "out/report.html").as_uri(), []

    with sync_playwright() as playwright:
        # Chromium's own services must not reach out either.
        offline = ["--host-resolver-rules=MAP * ~NOTFOUND"]
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=offline)
        page = browser.new_page()
        for event in ("console", "pageerror", "dialog", "requestfailed"):
            page.on(event, events.append)
        page.on(
            "request", lambda request: request.url.startswith("data:") or events.append(request.url)
        )
        page.goto(report)

        assert events == [report]
        assert page.inner_text("h1") == str(model)
        assert page.title() == f"ray-smooth: {model}"
        assert page.locator("script, img").count() == 0
        for section in ("sensitivity", "channels", "errors", "alphas", "coverage", "gate", "times"):
            assert page.locator(f"#{section} svg").bounding_box()["height"] > 100
            assert page.locator(f"#{section} svg path").count() > 5
        assert f"{result.summary['quality']['smoothed']['kl']:.3g}" in page.inner_text(
            ".card >> nth=0"
        )
        assert "95% interval" in page.inner_text(".card >> nth=0")
        assert page.inner_text("#setting") == result.summary["sensitivity"]["setting"]
        assert page.inner_text("#sequences").count(HOSTILE[-40:]) == 2
        assert "model.layers.*.mlp.down_proj\t1\t0\tunquantized" in page.inner_text("#schemes")
        assert "1 left unsmoothed" in page.inner_text("#account .Warning")
        assert "quantized KV cache" in page.inner_text("#skipped")
        assert page.locator("#worst tr").count() == 16
    assert (result.summary["experts"]["total"], result.summary["experts"]["reached"]) == (12, 11)
    assert "expert coverage is low" in str(result)
