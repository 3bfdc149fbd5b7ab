import pytest

from tests.serve.page.console import chromium, visiting


@pytest.fixture(scope="package")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def visit(browser, serve, stack):
    """Opens the page of an app, which it serves, or that at a URL."""

    def visit(app, server="hypercorn", path="/", **options):
        url = app if isinstance(app, str) else str(serve(app, server).base_url).rstrip("/")
        return stack.enter_context(visiting(browser, url + path, **options))

    return visit
