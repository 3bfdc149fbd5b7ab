import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshflow import ModelError
from meshflow._http import sse
from tests.models.wire import split


def cut(stream, points):
    edges = [0, *sorted(point % (len(stream) + 1) for point in points), len(stream)]
    return [stream[start:end] for start, end in itertools.pairwise(edges)]


@pytest.mark.parametrize("newline", [b"\n", b"\r\n", b"\r"])
@pytest.mark.parametrize("mark", [b"", b"\xef\xbb\xbf"])
def test_every_line_ending_and_every_split_gives_the_same_events(newline, mark):
    text = (
        "data: 你\u2028好\u2029\x85\n\nid: 1\nevent: two\ndata:a\n: note\ndata:  b\n\ndata: c\n\n"
    )
    stream = mark + text.encode().replace(b"\n", newline)
    expected = [(b"", "你\u2028好\u2029\x85".encode()), (b"two", b"a\n b"), (b"", b"c")]
    assert split(*(bytes([byte]) for byte in stream)) == expected
    for point in range(len(stream) + 1):
        assert split(*cut(stream, [point])) == expected


@pytest.mark.parametrize("line", [b":", b": ping", b"data: : keepalive", b"data:", b"data:  ", b""])
def test_a_keep_alive_is_not_an_event(line):
    assert split(line + b"\n\ndata: 1\n\n") == [(b"", b"1")]


def test_an_event_is_delivered_by_the_read_that_ends_it():
    assert sse.EventSplitter().feed(b"data: 1\r\r") == [(b"", b"1")]


def test_the_last_event_may_lack_its_blank_line_but_not_its_line_end():
    assert split(b"data: 1\n") == [(b"", b"1")]
    assert split(b"data: 1\n\ndata: {") == [(b"", b"1")]


def test_an_error_event_needs_no_data():
    assert split(b"event: error\n\n") == [(b"error", b"")]


FRAGMENTS = [
    b"data:",
    b"event:",
    b"error",
    b" ",
    b":",
    b"x",
    b"\r",
    b"\n",
    b"\n\n",
    b"\xef\xbb\xbf",
]


@given(st.lists(st.sampled_from(FRAGMENTS), max_size=40).map(b"".join), st.lists(st.integers(0)))
def test_any_stream_gives_the_same_events_however_it_is_cut(stream, points):
    assert split(*cut(stream, points)) == split(stream)


@given(st.lists(st.sampled_from([*FRAGMENTS, b"data: {}\n\n", b"data: {\r}\n\n", b"data: {\n}"])))
def test_a_read_that_looks_like_one_whole_event_is_read_in_its_context(chunks):
    assert split(b":\n", *chunks) == split(b":\n" + b"".join(chunks))


@pytest.mark.parametrize(
    ("chunk", "reads", "cause"),
    [
        (b"x" * 2**16, 129, "longer than 8 MiB"),
        (b"data: " + b"x" * 2**16 + b"\n", 129, "longer than 8 MiB"),
        (b"data: {}\n\n" * 1000, 501, "longer than 500,000 events"),
        (b":" + b"x" * 2**20 + b"\n\n", 256, "longer than 256 MiB"),
    ],
    ids=["line", "event", "events", "comments"],
)
def test_what_never_ends_is_refused_at_its_limit(chunk, reads, cause):
    splitter = sse.EventSplitter()
    for _ in range(reads - 2):
        splitter.feed(chunk)
    with pytest.raises(ModelError, match=cause):
        splitter.feed(chunk * 2)
