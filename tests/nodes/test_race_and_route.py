import pytest

from meshflow import Agent, OutputError, Team
from meshflow.models import OpenAIChat
from tests.support.fakes import FOREVER, echo, prompt_of, scripted
from tests.support.grammar import collect, outline
from tests.support.server import Server, answer


@pytest.mark.trio
async def test_the_first_success_wins_a_race_and_the_rest_are_cancelled(autojump_clock):
    members = [scripted("slow", ["so far", FOREVER]), scripted("broken", [1, OSError()])]
    stream = Team([*members, scripted("quick", [2, "won"])], "race").stream("go")
    chunks = await collect(stream)
    assert outline(chunks)[3:-1] == ["error broken", "node_end quick", "node_cancelled slow"]
    assert (stream.result.status, stream.result.output) == ("partial", "won")
    assert stream.result.usage.requests == 3


@pytest.mark.anyio
async def test_a_race_one_at_a_time_starts_nobody_after_the_winner():
    spare = scripted("spare", "unused")
    team = Team([scripted("broken", OSError()), echo("b"), spare], "race", max_concurrency=1)
    assert (await team.run("go")).output == "go"
    assert spare.model.requests == []


@pytest.mark.trio
async def test_a_race_fails_with_its_first_failure_only_when_all_fail(autojump_clock):
    team = Team([scripted("a", [2, OSError("late")]), scripted("b", [1, OSError("early")])], "race")
    with pytest.raises(OSError, match="early"):
        await team.run("go")


def desk(*answers):
    others = [echo("billing", description="Refunds and invoices."), echo("tech")]
    return Team([scripted("router", *answers), *others], "route")


@pytest.mark.anyio
async def test_a_router_quietly_picks_by_description():
    team = desk("hmm", "Billing.")
    stream = team.stream("my money")
    assert outline(await collect(stream))[:-1] == ["node_start billing", "node_end billing"]
    assert "- billing: Refunds and invoices.\n- tech" in prompt_of(team.agents[0], 0)
    assert (stream.result.output, stream.result.usage.requests) == ("my money", 3)


@pytest.mark.anyio
async def test_a_router_that_names_nobody_twice_fails_the_run():
    with pytest.raises(OutputError, match="pick one of billing, tech, but answered 'sales'"):
        await desk("hmm", "sales").run("go")


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("names", "said", "chosen"),
    [
        (["财务", "技术"], "我选择财务。", "财务"),
        (["财务", "财务主管"], "应该由财务主管处理", "财务主管"),
        (["経理", "サポート"], "サポートに任せます", "サポート"),
        (["재무", "기술"], "재무가 처리합니다", "재무"),
        (["ข่าว", "ข้าว"], "ฉันเลือกข้าวครับ", "ข้าว"),
        (["billing", "tech"], "我选择billing。", "billing"),
        (["财务", "技术"], "财务或技术", None),
        (["财务", "技术"], "发财。务必", None),
        (["bill", "tech"], "我选择billing。", None),
    ],
)
async def test_a_name_needs_no_spaces_in_a_script_that_has_none(names, said, chosen):
    team = Team([scripted("router", said, "?"), *map(echo, names)], "route")
    stream = team.stream("go")
    await collect(stream)
    assert list(stream.result.outputs) == ([chosen] if chosen else [])


def test_a_route_needs_an_agent_and_somewhere_to_go():
    with pytest.raises(TypeError, match="must be an Agent"):
        Team([Team([echo("a")]), echo("b")], "route")
    with pytest.raises(ValueError, match="needs members beside"):
        Team([echo("a")], "route")


@pytest.mark.anyio
async def test_only_the_second_try_holds_an_http_model_to_the_names():
    with Server(answer("hmm"), answer('{"name": "tech"}')) as server:
        router = Agent("router", model=OpenAIChat("m", base_url=server.url))
        result = await Team([router, echo("name"), echo("tech")], "route").run("go")
    first, second = (request.json.get("response_format") for request in server.requests)
    assert (first, list(result.outputs)) == (None, ["tech"])
    assert second["json_schema"]["schema"]["properties"]["name"]["enum"] == ["name", "tech"]
