import http.client
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pyarrow as pa
import pytest

from silvergrace.publish import build
from tests.serving.console.stage import TOKEN, console_of, items, manage
from tests.serving.hosts import ROOT, serving

pytest.register_assert_rewrite("tests.serving.console.panels")


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    """A host of version 9 of `ads` and of a model of vectors alone, which also waits in the store as version 10."""
    store = tmp_path_factory.mktemp("console")
    for name in ("ads", "vectors+"):
        (store / name).mkdir()
    build(items(), from_model=ROOT / "tests/released/format-1.pt", out=store / "ads/9.pt", device="cpu")
    vectors = pa.table({"item_id": ["near", "far"], "embedding": [[1.0] * 8, [-1.0] * 8], "brand": ["odd", "odd"]})
    build(vectors, out=store / "vectors+/1.pt", device="cpu")
    with serving(store, SILVERGRACE_MANAGEMENT_TOKEN=TOKEN) as host, ThreadPoolExecutor(1) as pool:
        shutil.copy(store / "vectors+/1.pt", store / "ads/10.pt")
        host.slow_call = pool.submit(call_slowly, host)  # which goes on while the first tests run
        yield host


def call_slowly(host):
    """Takes longer than the last bucket of latency, by holding back its body."""

    def body():
        yield b"{"
        time.sleep(13)
        yield b"}"

    with closing(http.client.HTTPConnection(host.addresses["inference"], timeout=240)) as connection:
        connection.request("POST", "/predictions/ads", body())
        return connection.getresponse().status


@pytest.fixture(scope="module")
def tab(host):
    """One page for all the tests, as a new one starts a process."""
    with console_of(host) as operator:
        yield operator


@pytest.fixture
def operator(tab, host):
    if not tab.page.url.startswith(tab.url):
        tab.open().locator("#unlock:visible, #panels:visible").wait_for()
    tab.reset()
    tab.page.evaluate("(token) => (sessionStorage.clear(), sessionStorage.setItem('token', token))", TOKEN)
    yield tab
    tab.page.unroute_all()
    tab.proxy.down = False
    manage(host, "POST", "/catalog/ads/resume", manage(host, "GET", "/catalog/ads")["paused"])
    tab.check()
