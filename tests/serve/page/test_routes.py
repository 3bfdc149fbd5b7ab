"""The page's files and routes. These tests need no browser."""

import re

from meshflow import Crew, Task
from meshflow.serve import App
from tests.serve.shop import by
from tests.support.fakes import echo


def test_the_files_need_no_token_and_each_page_has_a_nonce_of_its_own(serve, server):
    http = serve(App(echo("secret-name"), token="sesame"), server)
    page, again = http.get("/"), http.get("/")
    policy = page.headers["content-security-policy"]
    assert "default-src 'none'" in policy
    assert "unsafe" not in policy
    assert policy != again.headers["content-security-policy"]
    assert "secret-name" not in page.text
    linked = re.findall(r'"(_page/files/.*?)" nonce="(.*?)"', page.text)
    assert len(linked) == 4
    for path, nonce in linked:
        assert f"'nonce-{nonce}'" in policy
        assert http.get(path).headers["content-type"].startswith("text/")
    for name in ("index.html", "none.js", "..%2Froutes.py", "%00.js"):
        assert http.get(f"/_page/files/{name}").status_code == 404
    for path in ("/node", "/_page/markdown/" + "x" * 24):
        assert http.get(path).status_code == 401


def test_a_crews_inputs_are_listed_once_and_in_order(serve):
    tasks = [Task("{b} {a}", agent=echo("a")), Task("{a}", agent=echo("b"), expected_output="{c}")]
    assert serve(App(Crew(tasks))).get("/node").json()["inputs"] == ["b", "a", "c"]


def test_only_its_owner_gets_an_answers_markdown(serve, server, shop):
    http = serve(App(echo("a"), prepare=shop.settings()["prepare"]), server)
    http.once(run_id := http.start("*Hi*"), "completed")
    path = f"/_page/markdown/{run_id}"
    assert http.get(path).json() == ["div", {}, ["p", {}, ["em", {}, "Hi"]]]
    assert http.get(path, **by("eve")).status_code == 404
