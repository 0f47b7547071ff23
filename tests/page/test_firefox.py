"""The main path in a stock Firefox, through Mozilla's own driver: Playwright needs a patched one."""

import gc
import shutil
import socket

import pytest
from marionette_driver.keys import Keys
from marionette_driver.marionette import Marionette

from tests.page.visitor import BLUE, FRANCE, PARIS, SKY
from tests.serving import eventually

# The driver leaves open the sockets with which it waits for Firefox.
pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning")

TEXTS = "return [...document.querySelectorAll(arguments[0])].map(node => node.textContent.trim())"


@pytest.fixture
def firefox(tmp_path):
    program = shutil.which("firefox-esr") or shutil.which("firefox")
    assert program, "This test needs firefox on PATH."
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    prefs = {"browser.download.folderList": 2, "browser.download.dir": str(tmp_path)}
    driver = Marionette(bin=program, port=port, headless=True, prefs=prefs, gecko_log=str(tmp_path))
    driver.start_session()
    driver.timeout.implicit = 60
    driver.set_window_rect(width=1000, height=1000)
    yield driver
    driver.cleanup()
    gc.collect()


def test_ask_edit_export_reload_fill_and_extract(firefox, toy_server, tmp_path):
    def find(selector):
        return firefox.find_element("css selector", selector)

    def texts(selector):
        return firefox.execute_script(TEXTS, [selector])

    firefox.navigate(toy_server.url)
    find("#recording .token")
    find("#prompt").send_keys(SKY + Keys.ENTER)
    find("#chat .settled [value=markdown]").click()
    assert texts(".reading") == [BLUE]
    find("#chat [value=confidence]").click()
    find('.turn [data-slot="1"]').click()
    find(".alternative:enabled").click()
    find(".settled .changed")
    [edited] = texts(".turn .canvas")
    assert edited != BLUE

    find('[title="Export GIF"]').click()
    eventually(lambda: any(path.read_bytes().startswith(b"GIF89a") for path in tmp_path.glob("run-*.gif")))
    firefox.refresh()
    find(".settled")
    assert texts(".turn .canvas") == [edited] and texts(".actions") == ["2/2"]

    find("[value=fill]").click()
    find("[data-for=fill] [name=prompt]").send_keys(FRANCE)
    find("[name=gaps]").send_keys("The ___ of France is ___." + Keys.ENTER)
    find("#fill .settled")
    assert texts("#fill .canvas") == [PARIS]
    find("[value=extract]").click()
    find("[data-for=extract] [name=text]").send_keys(PARIS)
    find("[name=fields]").send_keys("city and country" + Keys.ENTER)
    find("#extract .values")
    firefox.refresh()
    find("#extract .values")
    assert texts("#extract dt span") == ["city", "country"]
