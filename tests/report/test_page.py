import html
import json
import os
import re
import shutil
import subprocess

import pytest
import torch
from matplotlib import pyplot

from sbitool import check, plots
from sbitool.report.page import _estimate
from tests.diagnostics.gaussian import SD, SHRINK, Gaussian, Posterior, pairs

NAMES = ["<script>document.title = 'ran'</script>", r"$\bad{ $ {{ 7 * 7 }}", "a_long_name_" * 6]
CHROMIUM = next(
    filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None
)
FLAGS = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
--disable-component-update --disable-sync --allow-file-access-from-files --dump-dom"""
# Headless windows cannot be as narrow as a phone, so the report is opened in frames.
PROBE = """<iframe src="report.html" width="1280" height="800"></iframe>
<iframe src="report.html" width="360" height="700"></iframe><pre></pre>
<script>onload = () => document.querySelector("pre").textContent = JSON.stringify(
  [...document.querySelectorAll("iframe")].map(({contentDocument: page, contentWindow: view}) => ({
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    tops: ["verdict", "estimates", "plots", "run"].map(id => page.getElementById(id).offsetTop),
    images: [...page.images].map(image => [image.naturalWidth, image.width, image.alt.length]),
    requests: view.performance.getEntriesByType("resource").map(entry => entry.name),
    scripts: page.scripts.length, title: page.title, text: page.body.innerText,
  })))</script>"""


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    torch.manual_seed(0)
    history = [{"training_loss": [2, 1], "validation_loss": [2, 1.5]}]
    posterior = Posterior(Gaussian(width=[0.6, 1, 1]).sample_batched, names=NAMES, history=history)
    report = check(posterior, *pairs(300, 3), observed=[1, 0, 0], seed=0)
    report.details["config"] = {"file": "<i>" + "long/path/" * 20}
    report.figures["Fit"] = plots.predictive_plot(torch.randn(50, 3))[0]
    path = tmp_path_factory.mktemp("page") / "new" / "report.html"
    report.save(path)
    return path


def test_the_page_is_one_file_that_links_to_nothing(page):
    text = page.read_text(encoding="utf-8")
    assert list(page.parent.iterdir()) == [page] and not pyplot.get_fignums()
    assert set(re.findall(r'(?:src|href)="(.{10})', text)) == {"data:image"}
    assert not re.search(r"<script|<i>|url\(|@import|https?://", text)


def test_the_estimates_are_the_posteriors(page):
    cells = re.findall(r"<td>([-\d.]+)</td>", page.read_text(encoding="utf-8"))
    assert [float(cell) for cell in cells[:2]] == pytest.approx([SHRINK, 0.6 * SD], abs=0.02)


@pytest.mark.parametrize(
    ("mean", "sd", "text"),
    [
        (2459000.5, 0.002, "2459000.50000"),
        (3e-21, 2e-22, "3.000e-21"),
        (7.0, 0, "7"),
        (0, 20, "0.0"),
    ],
)
def test_estimates_keep_the_digits_that_matter(mean, sd, text):
    assert _estimate(mean + sd * torch.tensor([-1, 1]).double().numpy())[0] == text


def test_a_page_with_few_pairs_and_many_observations_shows_another_posterior(tmp_path, device):
    checked = Gaussian()
    checked.device = device
    report = check(checked, *pairs(5, 1), observed=torch.zeros(7))
    report.posterior = Posterior(lambda shape, x: torch.full((*shape, len(x), 1), 42.0))
    report.save(tmp_path / "report.html")
    text = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "Verdict: warn" in text and "<td>42</td>" in text and "first 5 of 7" in text


@pytest.mark.skipif(CHROMIUM is None, reason="Chromium is not installed")
def test_the_page_in_chromium_at_desktop_and_phone_widths(page, tmp_path):
    shutil.copy(page, tmp_path)
    (tmp_path / "probe.html").write_text(PROBE)
    flags = FLAGS.split()
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags.append("--no-sandbox")
    profile, probe = f"--user-data-dir={tmp_path / 'profile'}", (tmp_path / "probe.html").as_uri()
    run = subprocess.run(
        [CHROMIUM, *flags, profile, probe], capture_output=True, timeout=120, check=True
    )
    views = json.loads(html.unescape(re.search(r"<pre>(.*?)</pre>", run.stdout.decode(), re.S)[1]))
    assert len(views) == 2
    for view in views:
        assert view["overflow"] == 0 and view["scripts"] == 0 and view["requests"] == []
        assert view["tops"] == sorted(view["tops"]) and view["tops"][0] < 50
        assert len(view["images"]) == 7
        assert all(
            natural > 0 and shown > 250 and alt > 0 for natural, shown, alt in view["images"]
        )
        assert view["title"] == "Posterior check: fail" and view["text"].startswith("Verdict: fail")
        assert all(name in view["text"] for name in NAMES)
