import shutil

import pytest

import roller
from tests.graph.graphs import AWKWARD_NAME, awkward

pytestmark = pytest.mark.oracle


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    playwright = pytest.importorskip("playwright.sync_api")
    browser = shutil.which("chromium") or shutil.which("chromium-browser") or pytest.skip("needs chromium on PATH")
    path = tmp_path_factory.mktemp("page") / "kernel.html"
    roller.draw(roller.compile(awkward(), "gfx950", sizes={"M": 256, "N": 256, "K": 512}), path)
    with playwright.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=browser).new_context(offline=True).new_page()
        requests, faults = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda message: faults.append(message.text))
        page.goto(path.as_uri())
        yield page
    assert requests == [path.as_uri()] and not faults


def test_stepping(page):
    page.click("[data-pass=translate]")
    assert "Loop over" not in page.text_content("#stage")
    page.keyboard.press("ArrowRight")
    assert page.get_attribute("[data-pass=tile]", "aria-current") == "true"
    assert "Loop over k.tile" in page.text_content("#stage .added")
    page.click("[data-view=coordinates]")
    assert "coordinates after tile" in page.text_content("#stage")


def test_clicking_an_operation(page):
    page.click("[data-view=control]")
    page.click("[data-pass=count_waits]")
    page.click("#stage .node:has-text('Store D')")
    details = page.text_content("#details")
    assert all(part in details for part in ("Transforms to D", "Address in D", "pitch(D)", "Assembly", "_store_"))
    page.click("#stage .node:has-text('Load <script>')")
    assert AWKWARD_NAME.replace("\n", "\\n") in page.text_content("#details")
    assert page.locator("script").count() == 2


@pytest.mark.parametrize(
    ("view", "word"),
    [("command", "<script>"), ("lanes", "Waves"), ("banks", "Reading"), ("assembly", "v_mfma"), ("why", "<script>")],
)
def test_other_views(page, view, word):
    page.click(f"[data-view={view}]")
    assert word in page.text_content("#stage") and "vgprs" in page.text_content("#stats")
    assert page.locator("script").count() == 2


def test_zoom(page):
    page.click("[data-view=command]")
    width = page.locator("#stage svg").bounding_box()["width"]
    page.click("#larger")
    assert page.locator("#stage svg").bounding_box()["width"] == pytest.approx(1.25 * width, abs=1)
