"""Both kinds of connection read the same bytes alike."""

import itertools

import pytest

from meshflow import Agent, Connections
from meshflow._http.by_httptools import _ResponseReader
from meshflow.models import OpenAIChat
from tests.support.server import DONE, HANG, Response, Server, token
from tests.support.transports import on_both_kinds, presenting

BODY = token("a") + token("b") + DONE
OK = b"HTTP/1.1 200 OK\r\n"
HEAD = OK + b"Transfer-Encoding: chunked\r\n\r\n"
SIZED = b"Content-Length: %d\r\n\r\n%b" % (len(BODY), BODY)
END = b"0\r\n\r\n"


def chunk(data, extension=b""):
    return b"%x%b\r\n%b\r\n" % (len(data), extension, data)


WHOLE = {
    "sized": OK + SIZED,
    "until the close": OK + b"\r\n" + BODY,
    "HTTP/1.0": b"HTTP/1.0 200 OK\r\n\r\n" + BODY,
    "no reason": b"HTTP/1.1 200\r\n" + SIZED,
    "bare LF": HEAD.replace(b"\r", b"") + chunk(BODY) + END,
    "empty and padded headers": OK + b"X-Empty:\r\nContent-Encoding:  identity \r\n" + SIZED,
    "a folded header": OK + b"X-Long: a\r\n b\r\n" + SIZED,
    "interim responses": b"HTTP/1.1 100 Go\r\n\r\nHTTP/1.1 103 Hints\r\n"
    + b"Content-Encoding: gzip\r\n\r\n"
    + (OK + SIZED),
    "extensions and trailers": HEAD + chunk(BODY, b";a=b") + b"0\r\nX-Late: 1\r\n\r\n",
    "a space after a size": HEAD + chunk(BODY, b" ") + END,
    "sized and chunked": OK + b"Content-Length: 3\r\n" + HEAD.removeprefix(OK) + chunk(BODY) + END,
    "junk after it": OK + SIZED + b"junk",
}

BROKEN = {
    "cut in the head": ([OK + b"X-Ha"], ""),
    "cut in a chunk": ([HEAD + chunk(token("a")) + b"ff\r\ndata"], "a"),
    "shorter than it says": ([OK + b"Content-Length: 999\r\n\r\n" + token("a")], "a"),
    "a bad size": ([HEAD + chunk(token("a")) + b"zz\r\n", HANG], "a"),
    "an upgrade": ([b"HTTP/1.1 101 X\r\nConnection: upgrade\r\nUpgrade: x\r\n\r\n", HANG], ""),
    "an endless header": ([OK + b"X-Long: ", b"x" * 4096], ""),
    "endless headers": ([OK, b"X-Many: x\r\n" * 400], ""),
    "an endless extension": ([HEAD + chunk(token("a")) + b"1;", b"x" * 4096], "a"),
    "an endless trailer": ([HEAD + chunk(token("a")) + b"0\r\nX-Long: ", b"x" * 4096], "a"),
}


async def outcome(server, connections):
    model = OpenAIChat("m", base_url=server.url, max_retries=0, require_end_marker=False)
    return await Agent("a", model=model).stream_chunks("Hi", connections=connections).wait()


@pytest.fixture(params=["plain", pytest.param("tls", marks=pytest.mark.slow)])
def tls(request):
    return presenting(request.getfixturevalue("authority")) if request.param == "tls" else None


@pytest.mark.anyio
@on_both_kinds
@pytest.mark.parametrize("form", WHOLE)
async def test_a_response_is_read_in_each_of_its_forms(form, fast, tls):
    with Server(Response([WHOLE[form]], None), tls=tls) as server:
        async with Connections(fast=fast) as connections:
            result = await outcome(server, connections)
    assert (result.error, result.output) == (None, "ab")


@pytest.mark.anyio
@on_both_kinds
@pytest.mark.parametrize("fault", BROKEN)
async def test_a_broken_response_fails_keeps_its_text_and_closes(fault, fast, tls):
    steps, text = BROKEN[fault]
    if "endless" in fault:
        steps = itertools.chain(steps, itertools.repeat(steps[-1]))
    with Server(Response(steps, None), tls=tls) as server:
        async with Connections(fast=fast) as connections:
            result = await outcome(server, connections)
            await server.wait_closed()
    assert "broke off" in str(result.error) and result.outputs.get("a", "") == text


@pytest.mark.anyio
@on_both_kinds
@pytest.mark.parametrize(
    "coding",
    [
        b"CHUNKED ",
        b"\tchunked",
        b"chunked\t",
        b"chunked,",
        b"chunked, identity",
        b"identity",
        b"gzip, chunked",
        b"chunked\r\nTransfer-Encoding: identity",
        b"\r\n chunked",
        b"",
    ],
)
async def test_framing_is_never_taken_for_the_body(coding, fast):
    split = chunk(token("a")) + chunk(token("b")[:3]) + chunk(token("b")[3:] + DONE) + END
    with Server(Response([HEAD.replace(b"chunked", coding) + split], None)) as server:
        async with Connections(fast=fast) as connections:
            result = await outcome(server, connections)
    assert result.output == "ab" or "Transfer-Encoding" in str(result.error)


@pytest.mark.anyio
async def test_a_second_response_is_never_taken_for_the_next_requests():
    other = OK + SIZED.replace(b'"a"', b'"x"')
    with Server(Response([OK + SIZED + other, HANG], None)) as server:
        async with Connections(fast=True) as connections:
            outputs = [(await outcome(server, connections)).output for _ in range(2)]
    assert (outputs, server.connections) == (["ab", "ab"], 2)


@pytest.mark.anyio
@pytest.mark.parametrize("form", [form for form in WHOLE if WHOLE[form][-len(BODY) :] != BODY])
async def test_the_fast_reader_gives_the_same_wherever_a_read_ends(form):
    async def receive():
        return reads.pop(0)

    for at in range(1, len(data := WHOLE[form])):
        reads, reader = [data[:at], data[at:]], _ResponseReader(receive)
        assert (await reader.read_head()).status_code == 200
        assert b"".join([part async for part in reader]) == BODY
