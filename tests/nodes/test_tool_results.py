"""What a tool returns, as the model gets it."""

import collections
import contextlib
import dataclasses
import datetime
import enum
import ipaddress
import itertools
import json
import sqlite3
import types
from xml.etree import ElementTree

import pydantic
import pytest

from meshflow import Message, ToolCall, ToolError
from tests.support.fakes import scripted

pytestmark = pytest.mark.anyio


async def result_of(fn):
    result = await scripted("a", ToolCall(fn.__name__), "Done.", tools=[fn]).run("go")
    stored = json.dumps(result.messages[2].to_dict(), ensure_ascii=False).encode()
    return Message.from_dict(json.loads(stored)).content


async def text_for(value):
    async def give():
        return value

    return await result_of(give)


class Name(str):
    pass


class Count(int):
    pass


@pydantic.dataclasses.dataclass
class Account:
    home: pydantic.HttpUrl
    key: str = pydantic.Field(exclude=True)


@pytest.mark.parametrize(
    ("value", "text"),
    [
        ({None: 1, True: 2, 1.5: 3}, '{"null":1,"true":2,"1.5":3}'),
        ({Name("a"): Count(1), Count(2): Name("b")}, '{"a":1,"2":"b"}'),
        ({None: [10**30, float("nan")]}, f'{{"null":[{10**30},null]}}'),
        (enum.Enum("Color", {"RED": "red"}, type=str).RED, "red"),
        ({"a": 1}.keys(), '["a"]'),
        (types.MappingProxyType({"a": range(2)}), '{"a":[0,1]}'),
        (collections.deque([{"a": 1}.items()]), '[[["a",1]]]'),
        ([Account("http://example.test", "sk")], '[{"home":"http://example.test/"}]'),
        (pydantic.SecretStr("sk"), '"**********"'),
        ("caf\udce9.txt", "caf\ufffd.txt"),
        ({"\udce9": ["caf\udce9.txt", "\ud83d\ude00"]}, '{"\ufffd":["caf\ufffd.txt","😀"]}'),
    ],
    ids=lambda value: type(value).__name__,
)
async def test_ordinary_values_become_text(value, text):
    assert await text_for(value) == text


async def test_numpys_numbers_and_arrays_become_json():
    numpy = pytest.importorskip("numpy")
    value = [numpy.int64(1), numpy.float32(0.5), numpy.bool_(True), numpy.eye(1)]
    assert await text_for(value) == "[1,0.5,true,[[1.0]]]"
    assert "2027-03-04T" in await text_for(numpy.datetime64("2027-03-04", "ns"))


async def test_a_plain_functions_iterator_is_read_in_its_thread():
    def query():
        def rows():
            with contextlib.closing(database):
                yield from database.execute("select 1 as id, 'a' as name")

        database = sqlite3.connect(":memory:")
        database.row_factory = sqlite3.Row
        return rows()

    assert await result_of(query) == '[{"id":1,"name":"a"}]'


async def test_an_iterator_is_not_used_up_by_a_first_try():
    assert await text_for([iter([1]), {None: 2}]) == '[[1],{"null":2}]'


async def test_an_endless_result_fails_the_agent():
    def count():
        return itertools.count()

    with pytest.raises(TypeError, match="more than 100,000 items"):
        await result_of(count)
    with pytest.raises(TypeError, match="more than 100,000 items"):
        await text_for(itertools.repeat(range(1000), 1000))


async def test_a_tool_errors_text_is_made_safe_too():
    async def find():
        raise ToolError("no caf\udce9.txt")

    assert await result_of(find) == "no caf\ufffd.txt"


async def test_columns_that_share_a_name_all_reach_the_model():
    with contextlib.closing(sqlite3.connect(":memory:")) as database:
        database.row_factory = sqlite3.Row
        row = database.execute("select 1 id, 2 id, 3 ID").fetchone()
    assert await text_for(row) == '{"id":1,"id:1":2,"ID":3}'


async def test_what_pydantic_excludes_stays_out_wherever_it_is_held():
    @pydantic.dataclasses.dataclass
    class User:
        password: str = pydantic.Field(exclude=True)

    holder = dataclasses.make_dataclass("Holder", ["users"])
    assert await text_for(holder(collections.OrderedDict(a=User("x")))) == '{"users":{"a":{}}}'


async def test_addresses_subclasses_of_dates_and_whatever_a_model_holds_are_written():
    class Day(datetime.date):
        pass

    held = pydantic.create_model("Held", it=(object, ...))(it={"a": 1}.keys())
    value = [ipaddress.ip_network("10.0.0.0/8"), Day(2027, 3, 4), held]
    assert await text_for(value) == '["10.0.0.0/8","2027-03-04",{"it":["a"]}]'


async def test_a_document_whose_keys_leave_out_its_content_is_refused():
    with pytest.raises(TypeError, match="Element"):
        await text_for(ElementTree.fromstring("<a>text</a>"))
