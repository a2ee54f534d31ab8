"""A catalog that is hard to show, and an operator at a host's console."""

import re
import shutil
from contextlib import contextmanager
from urllib.parse import urlsplit

import pyarrow as pa
import pytest

from silvergrace.request.parsing import MODES
from tests.released import models as released
from tests.serving.console.chromium import chromium
from tests.serving.console.proxy import PREFIX, proxy_to

TOKEN = "open sésame"
SCRIPT, IMAGE, FORMULA = "<script>document.title = 'run'</script>", "<img src=x onerror=document.title='run'>", "=1+1"
ODD_ID, EVEN, ODD = '<b>a/b?c#d "é"</b>', str(2**53), str(2**53 + 1)
TITLES = {ODD_ID: SCRIPT, EVEN: IMAGE, ODD: FORMULA}  # of the only items whose brand is `odd`
ODD_BRAND = """{"filter": "brand = 'odd'"}"""
# Each is one item's id, its campaign and its advertiser.
HARD = [
    "..",
    "../a/b%2F%",
    "x' OR brand = 'b1",
    '<img src=x> &id=+#"',
    'a\N{RIGHT SINGLE QUOTATION MARK} or b = \N{LEFT SINGLE QUOTATION MARK}"c',
]


def items():
    rows = released.items().to_pylist()
    for number, row in enumerate(rows):
        row |= {"title": row.pop("text"), "campaign_id": f"c{number % 6}", "advertiser_id": f"a{number % 2}"}
    for row, (item_id, title) in zip(rows[::5], TITLES.items()):  # these target everyone
        row |= {"item_id": item_id, "title": title, "brand": "odd"}
    for row, text in zip(reversed(rows), HARD):
        row |= dict.fromkeys(("item_id", "campaign_id", "advertiser_id"), text)
    return pa.Table.from_pylist(rows)


def manage(host, method, path, body=None):
    reply = host.manage(method, path, body=body, headers={"Authorization": f"Bearer {TOKEN}".encode()})
    assert reply.status == 200, reply.body
    return reply.json


def expect(locator):
    from playwright import sync_api

    sync_api.expect.set_options(timeout=60_000)
    return sync_api.expect(locator)


@contextmanager
def console_of(host):
    """An operator who reaches the host through a proxy, under a path prefix.

    Playwright runs an event loop in this thread, so the block must end before another module's tests begin.
    """
    pytest.importorskip("playwright")
    if not shutil.which("chromium"):
        pytest.skip("needs chromium")
    with proxy_to(host) as proxy, chromium() as browser:
        yield (operator := Operator(browser.new_page(), host, proxy))
        operator.check()


class Operator:
    """Notes whatever the page logs as an error, and every origin that it calls."""

    def __init__(self, page, host, proxy):
        self.page, self.proxy = page, proxy
        self.url = f"http://127.0.0.1:{proxy.server_port}{PREFIX}"
        self.direct_url = f"http://{host.addresses['management']}/"
        self.changes, self.dialog = page.locator("#changes"), page.get_by_role("dialog")
        self.reset()
        page.set_default_timeout(60_000)
        page.on("pageerror", lambda error: self.errors.append(str(error)))
        page.on("console", lambda message: message.type in ("error", "warning") and self.errors.append(message.text))
        page.on("request", lambda request: self.origins.add(urlsplit(request.url).netloc))

    def reset(self):
        self.errors, self.origins = [], set()
        self.refusals = {401}  # the browser logs each of these statuses by itself

    def check(self):
        """No text has become markup, nothing has failed, and no other origin was called."""
        assert self.page.title() != "run"
        assert self.page.locator(":is(main, dialog) :is(img, script, b)").count() == 0
        expected = re.compile(rf"Failed to load resource: .*({'|'.join(map(str, self.refusals))})")
        assert [error for error in self.errors if not expected.match(error)] == [], self.errors
        assert self.origins <= {urlsplit(url).netloc for url in (self.url, self.direct_url)}, self.origins

    def open(self, query=""):
        self.page.goto(self.url + query)
        return self.page

    def unlock(self, token=TOKEN):
        self.page.get_by_label("Token").fill(token)
        self.page.keyboard.press("Enter")

    def look_again(self):
        """Comes back to the tab, which spares waiting for the next poll."""
        self.page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")

    def panel(self, name):
        return self.page.get_by_role("region", name=name)

    def button(self, name, panel=None):
        return (self.panel(panel) if panel else self.page).get_by_role("button", name=name, exact=True)

    def press(self, name, panel=None):
        self.button(name, panel).click()

    def answer(self, verb):
        self.dialog.get_by_role("button", name=verb).click()

    def confirm(self, name, verb):
        self.press(name)
        self.answer(verb)

    def told(self, text, tone="good"):
        expect(self.changes.locator(f".{tone}")).to_contain_text(text)

    def run(self, text):
        self.page.get_by_label("Request, in JSON").fill(text)
        self.press("Run")

    def mode(self, name):
        return self.page.get_by_role("group", name=name)

    def expect_results(self, ids, modes=MODES):
        for mode in modes:
            shown = self.mode(mode).locator(".literal")
            expect(shown).to_have_count(len(ids))
            for one in ids:
                expect(shown.filter(has_text=one)).to_have_count(1)

    def row(self, table, name):
        named = self.page.get_by_role("rowheader").get_by_text(name, exact=True)
        named = named.or_(self.page.get_by_role("rowheader", name=name, exact=True))
        return self.page.get_by_role("table", name=table, exact=True).get_by_role("row").filter(has=named)

    def search(self, by, text):
        self.page.locator("#search-by").select_option(label=by)
        self.page.get_by_label("Search for").fill(text)
        self.page.keyboard.press("Enter")

    def expect_found(self, ids):
        expect(self.page.locator("#items tbody th .literal")).to_have_text(list(ids))

    def by_id(self, action, kind, id):
        """Pauses or resumes with the form."""
        self.page.get_by_label("Kind").select_option(label=kind)
        self.page.get_by_label("Id", exact=True).fill(id)
        self.press(action)
