"""The page in Chromium, as a person uses it."""

import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

CHROMIUM = shutil.which("chromium")
QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]

needs_chromium = pytest.mark.skipif(CHROMIUM is None, reason="chromium is not on PATH")
in_chromium = [pytest.mark.slow, needs_chromium]


@contextmanager
def chromium():
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=CHROMIUM,
            args=QUIET,
            ignore_default_args=["--disable-back-forward-cache"],
        )


@contextmanager
def visiting(browser, url, address="", **options):
    """A script error, a dialog, a policy violation or a request elsewhere fails the test."""
    problems = []
    with browser.new_context(**options) as context:
        context.on("weberror", lambda error: problems.append(error.error))
        context.on("dialog", lambda dialog: problems.append(dialog.message) or dialog.dismiss())
        context.on("console", lambda line: "Policy" in line.text and problems.append(line.text))
        context.on("request", lambda sent: sent.url.startswith(url) or problems.append(sent))
        yield Console(context.new_page(), url, address)
    assert problems == []


class Console:
    def __init__(self, page, url, address=""):
        self.page, self.url = page, url
        self.box = page.get_by_role("textbox", name="Message", exact=True)
        self.status = page.get_by_role("status")
        self.problem = page.locator("#problem")
        self.turns = page.locator(".turn")
        self.answers = page.get_by_role("region", name="Answer")
        self.notices = self.turns.last.locator(".notices")
        self.timeline = self.turns.last.get_by_role("table", name="Timeline")
        self.listed = page.get_by_role("navigation").get_by_role("link")
        self.titles = page.locator("nav .title")
        self.dialog = page.get_by_role("dialog")
        self.inbox = page.get_by_role("link", name="Inbox")
        page.goto(url + address)

    @property
    def address(self):
        return "#" + self.page.url.partition("#")[2]

    def new_tab(self, address=None):
        """It shows the same conversation, unless `address` names another."""
        address = self.address if address is None else address
        return Console(self.page.context.new_page(), self.url, address)

    def new(self):
        self.button("New").click()
        expect(self.turns).to_have_count(0)
        self.wait_for("Ready")

    def open(self, title):
        self.listed.filter(has_text=title).click()
        expect(self.listed.filter(has_text=title)).to_have_attribute("aria-current", "page")

    def ask_to(self, verb, title):
        self.listed.filter(has_text=title).hover()
        self.button(f"{verb} {title}").click()

    def confirm(self, verb):
        self.dialog.get_by_role("button", name=verb, exact=True).click()
        expect(self.dialog).to_have_count(0)

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def card(self, name):
        return self.turns.last.get_by_role("article", name=name, exact=True)

    def question(self, text):
        return self.page.get_by_role("form", name=text)

    def wait_until_loaded(self):
        expect(self.page.locator("#welcome:visible, .turn").first).to_be_attached()

    def attach(self, name, data, media_type="text/plain"):
        self.wait_until_loaded()  # the page learns the limit of a file from the server
        with self.page.expect_file_chooser() as chooser:
            self.button("Attach files").click()
        chooser.value.set_files({"name": name, "mimeType": media_type, "buffer": data})

    def submit(self, text="Go"):
        self.box.fill(text)
        self.box.press("Control+Enter")

    def send(self, text="Go", until="Completed"):
        """Send a message that the server takes, and wait for a status of its turn."""
        self.wait_until_loaded()
        earlier = self.turns.count()
        self.submit(text)
        expect(self.turns).to_have_count(earlier + 1)
        self.wait_for(until)

    def wait_for(self, status):
        expect(self.status).to_have_text(status)

    def until(self, condition):
        """Wait for a state of the server, while the browser's events are handled."""
        for _ in range(2000):
            if condition():
                return
            self.page.wait_for_timeout(10)
        raise AssertionError("gave up waiting")

    def boxes(self, *names):
        """Where those cards are, all in one frame."""
        for name in names:
            expect(self.card(name)).to_be_visible()
        return self.page.evaluate(
            """names => names.map(name => document
                .querySelector(`article[aria-label="${name}"]`).getBoundingClientRect().toJSON())""",
            names,
        )

    def row(self, name):
        """Of the timeline."""
        heading = self.page.get_by_role("rowheader", name=name, exact=True)
        return self.timeline.get_by_role("row").filter(has=heading)

    def bar(self, name):
        """Where its first bar starts and ends, in percent."""
        left, width = (
            self.row(name)
            .locator(".bar")
            .first.evaluate("({ style }) => [style.left, style.width].map(parseFloat)")
        )
        return left, left + width

    def stored(self):
        """The turns in IndexedDB, as pairs of a key and a record."""
        return [pair for pair in self.all_stored() if len(pair[0]) == 3]

    def store(self, pairs):
        expect(self.page.locator("#welcome")).to_be_visible()
        self.page.evaluate(
            """pairs => new Promise((resolve) => {
                indexedDB.open("meshflow").onsuccess = ({ target }) => {
                    const transaction = target.result.transaction("turns", "readwrite");
                    const turns = transaction.objectStore("turns");
                    for (const [key, record] of pairs) turns.put(record, key);
                    transaction.oncomplete = resolve;
                };
            })""",
            pairs,
        )
        self.page.reload()

    def all_stored(self):
        return self.page.evaluate(
            """async () => {
                const result = (request) => new Promise((resolve) => {
                    request.onsuccess = () => resolve(request.result);
                });
                const turns = (await result(indexedDB.open("meshflow")))
                    .transaction("turns").objectStore("turns");
                const [keys, records] = await Promise.all(
                    [turns.getAllKeys(), turns.getAll()].map(result));
                return keys.map((key, index) => [key, records[index]]);
            }"""
        )


def seen_by(agent, request=-1):
    return [message.content for message in agent.model.requests[request].messages]
