"""Running a test on both kinds of connection, with TLS and without."""

import ssl

import pytest
import trustme

from meshflow._http import loading
from meshflow._http.pool import Pool
from tests.support.server import Server

on_both_kinds = pytest.mark.parametrize("fast", [False, True], ids=["httpx2", "fast"])

on_every_transport = pytest.mark.usefixtures("transport")
"""Each run of the test has that kind of connection, and with TLS so has each `Server`."""


def presenting(authority, name="127.0.0.1"):
    """A server's context, with a certificate for `name`."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert(name).configure_cert(context)
    return context


@pytest.fixture(scope="session")
def _authority(tmp_path_factory):
    authority, path = trustme.CA(), tmp_path_factory.mktemp("tls") / "authority.pem"
    authority.cert_pem.write_to_path(path)
    return authority, path


@pytest.fixture
def authority(_authority, monkeypatch):
    """The only one that meshflow trusts during the test."""
    monkeypatch.setenv("SSL_CERT_FILE", str(_authority[1]))
    monkeypatch.setattr(loading.tls_context, "_value", None)
    return _authority[0]


@pytest.fixture(
    params=[
        "httpx2",
        pytest.param("fast", marks=pytest.mark.slow),
        pytest.param("httpx2+tls", marks=pytest.mark.slow),
        pytest.param("fast+tls", marks=pytest.mark.slow),
    ]
)
def transport(request, monkeypatch):
    monkeypatch.setitem(Pool.__init__.__kwdefaults__, "fast", "fast" in request.param)
    if "tls" in request.param:
        monkeypatch.setattr(Server, "tls", presenting(request.getfixturevalue("authority")))
    return request.param
