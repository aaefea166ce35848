import re
import shutil

import numpy as np
import pytest
from playwright.sync_api import sync_playwright
from support import clicks, quick

from lowcross.model.folder import model_id

HOSTILE = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if path is None:
        pytest.skip("needs Chromium or Chrome on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--host-resolver-rules=MAP * ~NOTFOUND"])


@pytest.mark.parametrize("fields", [5, 125])
def test_the_report_shows_users_text_as_text_fits_the_window_and_fetches_nothing(fields, browser, tmp_path):
    frame, random = clicks(1000), np.random.default_rng(0)
    frame = frame.rename(columns={"price": HOSTILE, "colour": "颜色"}).replace(
        {"red": "红色", "blue": HOSTILE}
    )
    columns = dict(frame.items()) | {f"x{index}": random.normal(size=1000) for index in range(fields - 3)}
    quick(columns, epochs=10, out=tmp_path / "model")
    page, fetched = browser.new_page(), []
    page.on("request", lambda request: fetched.append(request.url))
    page.goto((tmp_path / "model" / "report.html").as_uri())
    text = page.inner_text("body")
    assert (
        HOSTILE in text
        and "颜色" in text
        and text.index("times in 100") < text.index("AUC") < text.index("Technical details")
    )
    assert text.index("1,000 rows") < text.index(model_id(tmp_path / "model")) < 200
    assert (
        page.locator("figure").count()
        == page.locator("figure .legend").count()
        == page.locator("figcaption").count()
    )
    assert len(fetched) == 1 and page.locator("img, script").count() == 0
    assert page.locator("figure svg").count() == page.locator("svg").count() >= 4
    for width in (1280, 360):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_a_weak_cross_stays_pale_and_the_dates_are_the_logs(tmp_path):
    frame = (
        clicks(3000).drop(columns="colour").assign(day=np.datetime64("2024-03-01") + np.arange(3000) // 300)
    )
    quick(frame, time="day", epochs=8, out=tmp_path / "model")
    page = (tmp_path / "model" / "report.html").read_text(encoding="utf-8")
    assert "2024-03-01 00:00 to 2024-03-10 00:00" in page and 'class="strong"' not in page
    assert 0 < max(map(float, re.findall(r'fill-opacity="(.*?)"', page))) < 0.2
