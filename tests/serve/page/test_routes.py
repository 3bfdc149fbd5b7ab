"""The page's files and routes. These tests need no browser."""

import re

from meshflow import Crew, Task
from meshflow.serve import App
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
    assert len(linked) == 6
    for path, nonce in linked:
        assert f"'nonce-{nonce}'" in policy
        assert http.get(path).headers["content-type"].startswith("text/")
    for name in ("index.html", "none.js", "..%2Froutes.py", "%00.js"):
        assert http.get(f"/_page/files/{name}").status_code == 404
    assert http.get("/node").status_code == 401
    assert http.post("/_page/markdown", json={"text": "Hi"}).status_code == 401


def test_a_crews_inputs_are_listed_once_and_in_order(serve):
    tasks = [Task("{b} {a}", agent=echo("a")), Task("{a}", agent=echo("b"), expected_output="{c}")]
    assert serve(App(Crew(tasks))).get("/node").json()["inputs"] == ["b", "a", "c"]


def test_markdown_is_rendered_from_a_text(serve, server):
    http = serve(App(echo("a")), server)
    tree = http.post("/_page/markdown", json={"text": "*Hi*"}).json()
    assert tree == ["div", {}, ["p", {}, ["em", {}, "Hi"]]]
    assert http.post("/_page/markdown", json={"text": 1}).status_code == 422
