"""The page in Debian's chromium, which opens only local files and can resolve no host."""

import shutil

import numpy as np
import pytest
from report_support import fine_tune, layer_names, result_of

from rxhash import diff
from rxhash._diff.findings import Difference
from rxhash._diff.report.page import report_page

CHROMIUM, DRIVER = shutil.which("chromium"), shutil.which("chromedriver")
pytestmark = pytest.mark.skipif(not (CHROMIUM and DRIVER), reason="needs chromium and chromium-driver")
FLAGS = (
    *("--headless", "--no-sandbox", "--disable-gpu", "--disable-dev-shm-usage", "--no-first-run"),
    *("--disable-background-networking", "--disable-component-update", "--disable-sync", "--no-proxy-server"),
    *("--host-resolver-rules=MAP * ~NOTFOUND", "--remote-debugging-pipe", "--window-size=1000,2000"),
)


@pytest.fixture(scope="module")
def browser():
    webdriver = pytest.importorskip("selenium.webdriver")
    options = webdriver.ChromeOptions()
    options.binary_location = CHROMIUM
    for flag in FLAGS:
        options.add_argument(flag)
    # With the driver's path given, Selenium neither downloads one nor sends statistics.
    with webdriver.Chrome(options, webdriver.ChromeService(DRIVER)) as driver:
        yield driver


@pytest.fixture
def show(browser, tmp_path):
    def show(text):
        (tmp_path / "page.html").write_text(text, encoding="utf-8")
        browser.get((tmp_path / "page.html").as_uri())

    return show


def page(result):
    return report_page(result._summary, ("a", "<i>b"))


def texts(browser, selector):
    return browser.execute_script(
        "return [...document.querySelectorAll(arguments[0])].map(each => each.textContent)", selector
    )


def tensors(browser):
    return texts(browser, "#findings td:nth-child(2)")


def click(browser, title):
    browser.find_element("xpath", f"//button[text()='{title}']").click()


def test_the_table_sorts_and_the_map_darkens_with_the_change(browser, show):
    result = diff(*fine_tune(), values=True)
    show(page(result))
    by_size = [each.name for each in sorted(result.findings, key=lambda each: each.values["rel_l2"])]
    assert tensors(browser) == by_size[::-1]
    click(browser, "Tensor")
    assert tensors(browser) == sorted(by_size)
    for order in (by_size[::-1], by_size):
        click(browser, "Relative L2")
        assert tensors(browser) == order
    cells = browser.find_elements("css selector", ".map tr:nth-child(2) td")
    reds = [int(cell.value_of_css_property("background-color")[5:].split(",")[0]) for cell in cells]
    assert len(reds) == 4
    assert reds == sorted(set(reds), reverse=True)
    assert not browser.get_log("browser")


@pytest.mark.parametrize("in_notebook", [False, True])
def test_names_stay_text(browser, show, in_notebook):
    words = [
        "</script><i>",
        "<!--<script>",
        "'\"><i>",
        "&lt;i>",
        "</pre></iframe><i>",
        "a\u202eb",
        "a\x1b\0\nb",
    ]
    shown = [*words[:5], "a\\u202eb", "a\\x1b\\x00\\nb"]
    base = {f"{word}.{layer}": np.arange(4.0) + layer for word in words for layer in range(2)}
    result = diff(base, {name: array**2 for name, array in base.items()}, values=True)
    show(result._repr_html_() if in_notebook else page(result))
    assert not texts(browser, "i")
    if in_notebook:
        browser.switch_to.frame(0)
    assert sorted(tensors(browser)) == sorted(f"{word}.{layer}" for word in shown for layer in range(2))
    assert sorted(texts(browser, ".map th[scope=row]")[1:]) == sorted(f"{word}.*" for word in shown)
    assert not texts(browser, "i")
    assert texts(browser, "body")[0].replace("\n", "").isprintable()


def test_the_policy_stops_a_script_that_is_not_the_pages_own(browser, show, tmp_path):
    (tmp_path / "other.js").write_text("document.title = 'ran'")
    text = page(diff(*fine_tune())).replace("</body>", '<script src="other.js"></script></body>')
    show(text)
    assert browser.title.startswith("rxhash: DIFFERENT")
    show(text.replace("Content-Security-Policy", "nothing"))
    assert browser.title == "ran"
    browser.get_log("browser")


def test_without_scripts_the_verdict_and_the_map_show(browser, show):
    browser.execute_cdp_cmd("Emulation.setScriptExecutionDisabled", {"value": True})
    try:
        show(page(diff(*fine_tune(), values=True)))
        text = browser.find_element("tag name", "body").text
    finally:
        browser.execute_cdp_cmd("Emulation.setScriptExecutionDisabled", {"value": False})
    assert "DIFFERENT: 21 changed" in text
    assert "layers.*.attn.q" in text
    assert "Previous" not in text


def test_two_results_in_one_notebook_keep_apart(browser, show):
    show("".join(diff(*fine_tune(layers))._repr_html_() for layers in (2, 3)))
    assert [text.split(" (")[0] for text in texts(browser, "pre")] == [
        f"DIFFERENT: {n} changed" for n in (7, 14)
    ]
    browser.switch_to.frame(0)
    browser.find_element("id", "filter").send_keys("mlp")
    assert len(tensors(browser)) == 3
    browser.switch_to.default_content()
    browser.switch_to.frame(1)
    assert len(tensors(browser)) == 14


def test_each_of_100_000_findings_can_be_reached_in_a_small_document(browser, show):
    names = layer_names(14_286)[:100_000]
    show(page(result_of([Difference("changed", name) for name in names], names)))
    assert browser.execute_script("return document.querySelectorAll('*').length") < 2000
    click(browser, "Next")
    assert texts(browser, "#range") == ["101 to 200 of 100,000"]
    assert tensors(browser) == sorted(names)[100:200]
    click(browser, "Tensor")
    click(browser, "Tensor")
    assert tensors(browser)[0] == "layers.14285.mlp.up.weight"
    browser.find_element("id", "filter").send_keys("S.9999.mlp.g")
    assert tensors(browser) == ["layers.9999.mlp.gate.weight"]
