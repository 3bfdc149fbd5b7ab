import pytest

from meshflow import Message, ToolCall
from meshflow.models import Request, ToolSpec
from tests.support.fakes import scripted


@pytest.mark.parametrize(
    ("word", "tokens"),
    [("word", 100), ("язык", 200), ("لغات", 200), ("भाषा", 300), ("ภาษา", 300), ("语言模型", 300),
     ("ことばの", 300), ("언어모델", 300), ("😀😁😂😃", 800), ("\ud800abc", 100)],
)  # fmt: skip
def test_an_estimate_counts_each_script_by_its_density_wherever_the_text_is(word, tokens):
    def places(text):
        yield Request((Message("user", text),))
        yield Request((Message("assistant", tool_calls=[ToolCall("f", {"a": text})]),))
        yield Request((), tools=(ToolSpec("f", text, {}),))
        yield Request((), tools=(ToolSpec("f", "", {"description": text}),))

    for empty, full in zip(places(""), places(word * 100), strict=True):
        assert full.estimate() - empty.estimate() == tokens


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("piece", "tokens"),
    [("a", 1), ("seventh", 1), ("eighteen", 2), (" привет", 1), ("语言模型" * 10, 30)],
)
async def test_a_short_streamed_piece_is_one_token_and_a_long_one_is_measured(piece, tokens):
    assert (await scripted("a", [piece]).run("go")).usage.output_tokens == tokens
