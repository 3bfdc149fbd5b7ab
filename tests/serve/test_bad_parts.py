"""After any one bad part, the next plain message works, on every protocol and every route."""

import base64
import json

import attrs
import pytest

from meshflow import (
    Agent,
    File,
    GroupChat,
    GroupChatManager,
    Message,
    ModelError,
    Team,
    ToolCall,
    ToolContext,
    tool,
)
from meshflow.middleware import InputGuard
from meshflow.serve import App
from meshflow.serve._web.uploads import SHED, Shedder
from tests.models import strict
from tests.models.wire import COMPATIBLE, block, stop
from tests.serve.asgi import Call
from tests.support.fakes import scripted
from tests.support.server import DONE, Response, Server, delta, refusal

pytestmark = pytest.mark.anyio

LIMIT = 200_000
PNG, JPEG = b"\x89PNG\r\n\x1a\n", b"\xff\xd8\xff\xe0"
GOOD = File(PNG + b"a good one", "image/png", name="good.png")
HUGE = File(PNG + b"\1" * 9000, "image/png", name="huge.png")
GIF = File(b"GIF89a", "image/gif", name="moving.gif")
PDF = File(b"%PDF-1.7 broken", "application/pdf", name="broken.pdf")
RESULTS = {"huge": HUGE, "gif": GIF, "pdf": PDF, "long": "row " * 9000, "vile": "VILE words"}
RESULTS |= {"docx": File(b"PK\3\4\0", "application/msword"), "good": GOOD}


def encoded(data):
    return base64.b64encode(data).decode()


def provider(request):
    """Refuses what real ones do. `fetch NAME` makes it call the tool of that name."""
    text = json.dumps(request.json)
    said = request.json.get("messages") or request.json["input"]
    for sign, status, error in [
        (encoded(HUGE.data), 400, "image exceeds 5 MB maximum"),
        (encoded(GIF.data), 400, "Unsupported MIME type: image/gif"),
        (encoded(PDF.data), 400, "The PDF specified was not valid."),
        ("VILE", 400, {"code": "content_filter", "message": "Filtered."}),
        (f"image/png;base64,{encoded(JPEG)[:4]}", 400, "Image does not match the media type"),
        (f'image/png", "data": "{encoded(JPEG)[:4]}', 400, "Image does not match the media type"),
    ]:
        if sign in text:
            return refusal(status, error)
    if len(text) > 30_000:
        return refusal(400, "prompt is too long")
    last = json.dumps(said[-1])
    if "SILENCED" in text:  # as Claude's classifiers do, for as long as it is in the history
        ending = {"completions": [delta("content_filter"), DONE], "messages": [stop("refusal")]}
        if steps := ending.get(request.path.rpartition("/")[2]):
            return Response(steps)
        return refusal(400, {"code": "content_filter", "message": "Filtered."})
    if "HALTED" in text and "Next" in last:
        return refusal(400, {"code": "content_filter", "message": "Filtered."})
    if "HALTED" in text:
        return strict.reply(request, "Sure, ", [], ending="content_filter")
    if "Next" in last:
        return strict.reply(request, "Fine", [])
    if "cut off" in last and request.path.endswith("/messages"):
        thought = block(0, {"type": "thinking"}, {"signature": "s"})
        return Response(
            [thought, block(1, {"type": "text", "text": "Ha"}), thought, stop("max_tokens")]
        )
    if "cut off" in last:
        return strict.reply(request, "Ha", ["c"], thinks=True, ending="length")
    if '"fetch' in last:
        return strict.reply(request, "", ["c"])
    return strict.reply(request, "Seen", [])


@attrs.frozen
class Case:
    """`told` are the words of the failure, if the turn is to fail."""

    text: str = "Look"
    file: tuple | None = None
    result: str = ""
    told: tuple = ()
    is_unsent: bool = False


HEIC = b"\0\0\0\x18ftypheic"
CASES = {
    "heic": Case(file=("a.heic", "image/heic", HEIC), told=("a.heic", "PNG"), is_unsent=True),
    "heic as jpeg": Case(file=("a.jpg", "image/jpeg", HEIC), told=("a.jpg", "PNG"), is_unsent=True),
    "docx": Case(file=("a.docx", "", b"PK\3\4\0"), told=("a.docx", "PDF"), is_unsent=True),
    "cp1252": Case(
        file=("a.csv", "text/csv", b"caf\xe9"), told=("a.csv", "as UTF-8"), is_unsent=True
    ),
    "empty": Case(file=("a.png", "image/png", b""), told=("a.png", "empty"), is_unsent=True),
    "over the limit": Case(
        file=("a.png", "image/png", PNG * LIMIT), told=("larger than",), is_unsent=True
    ),
    "refused image": Case(file=("huge.png", "image/png", HUGE.data), told=("huge.png", "smaller")),
    "refused pdf": Case(file=("b.pdf", "application/pdf", PDF.data), told=("b.pdf", "format")),
    "long file": Case(file=("a.log", "text/plain", b"row " * 9000), told=("a.log", "smaller part")),
    "long task": Case("row " * 9000, told=("shorter message",)),
    "filtered": Case("VILE", told=("reword",)),
    "silenced": Case("SILENCED", told=("reword",)),
    "guarded": Case("FORBIDDEN", told=("not that",)),
    "jpeg as png": Case(file=("a.png", "image/png", JPEG)),
    "jsonl": Case(file=("data.jsonl", "", b"{}\n")),
    "dockerfile": Case(file=("Dockerfile", "application/octet-stream", b"FROM x")),
    "script": Case(file=("a.rb", "application/x-ruby", b"puts 1")),
    "cut reply": Case("cut off"),
    "filtered reply": Case("HALTED"),
    **{f"{name} result": Case("fetch", result=name) for name in ("huge", "gif", "pdf", "docx")},
    "long result": Case("fetch", result="long", told=("ask for less",)),
    "filtered result": Case("fetch", result="vile", told=("ask otherwise",)),
}


class Client:
    """It keeps whatever it has sent and got, as chat clients do, and knows the text of a turn."""

    def __init__(self, app):
        self.app, self.messages, self.said = app, [], ""

    async def post(self, path, body):
        call = await Call(self.app, "POST", path, body).run()
        lines = [x[6:] for x in call.body.decode().splitlines() if x.startswith("data: {")]
        self.said = call.body.decode()
        self.events = list(map(json.loads, lines))
        return call


class Runs(Client):
    async def say(self, text, file=None):
        files = [{"name": file[0], "media_type": file[1], "data": encoded(file[2])}] if file else []
        call = await self.post("/runs", {"task": text, "files": files, "history": self.messages})
        if call.status == 200:
            run = await Call(self.app, "GET", f"/runs/{call.headers[b'x-run-id'].decode()}").run()
            new = json.loads(run.body)["messages"]
            self.messages += [new[0] | {"files": files}, *new[1:]] if new and files else new
        elif call.status == 422:
            self.messages.append({"role": "user", "content": text, "files": files})
        return self.events[-1]["content"] if self.events else ""


class OpenAI(Client):
    async def say(self, text, file=None):
        parts = [{"type": "text", "text": text}]
        if file:
            url = f"data:{file[1] or 'application/octet-stream'};base64,{encoded(file[2])}"
            parts.append({"type": "file", "file": {"filename": file[0], "file_data": url}})
        self.messages.append({"role": "user", "content": parts})
        reply = json.loads(
            (await self.post("/v1/chat/completions", {"messages": self.messages})).body
        )
        self.messages += [choice["message"] for choice in reply.get("choices", ())]
        assert "choices" in reply or reply["error"]["type"] == "invalid_request_error"
        return self.messages[-1]["content"] if "choices" in reply else ""


class Vercel(Client):
    async def say(self, text, file=None):
        parts = [{"type": "text", "text": text}]
        if file:
            url = f"data:{file[1]};base64,{encoded(file[2])}"
            parts.append({"type": "file", "filename": file[0], "mediaType": file[1], "url": url})
        self.messages.append({"role": "user", "parts": parts})
        await self.post("/vercel", {"messages": self.messages})
        parts, metadata, answer = [], {}, ""
        for event in self.events:
            if event["type"] == "tool-input-available":
                parts.append({"type": "tool-look", "toolCallId": event["toolCallId"]})
            elif event["type"] == "tool-output-available":
                parts[-1] |= {"state": "output-available", "output": event["output"]}
            answer += event["delta"] if event["type"] == "text-delta" else ""
            metadata |= event.get("messageMetadata", {})
        parts.append({"type": "text", "text": answer})
        self.messages.append({"role": "assistant", "parts": parts, "metadata": metadata})
        return answer


class AGUI(Client):
    async def say(self, text, file=None):
        parts = [{"type": "text", "text": text}]
        if file:
            source = {"type": "data", "mimeType": file[1], "value": encoded(file[2])}
            parts.append({"type": "document", "source": source, "metadata": {"name": file[0]}})
        self.messages.append({"id": "u", "role": "user", "content": parts})
        await self.post("/ag-ui", {"threadId": "t", "runId": "r", "messages": self.messages})
        for event in self.events:
            match event["type"]:
                case "TEXT_MESSAGE_START":
                    self.messages.append({"id": "a", "role": "assistant", "content": ""})
                case "TEXT_MESSAGE_CONTENT":
                    self.messages[-1]["content"] += event["delta"]
                case "TOOL_CALL_START":
                    function = {"name": "look", "arguments": "{}"}
                    call = {"id": event["toolCallId"], "type": "function", "function": function}
                    self.messages[-1]["toolCalls"] = [call]
                case "TOOL_CALL_RESULT":
                    result = {key: event[key] for key in ("toolCallId", "content")}
                    self.messages.append({"id": "t", "role": "tool", **result})
                case "MESSAGES_SNAPSHOT":
                    self.messages = event["messages"]
        return (self.events[-1].get("result") or "") if self.events else ""


class Library(Client):
    async def say(self, text, file=None):
        try:
            files = (
                [File(file[2], file[1] or "application/octet-stream", name=file[0])] if file else []
            )
        except ValueError as error:
            self.said = str(error)
            return ""
        result = await self.app.stream_chunks(text, files=files, history=self.messages).wait()
        self.messages += result.transcript
        return result.output


def agent_for(server, protocol, result=""):
    guard = InputGuard(lambda ctx, task: "FORBIDDEN" not in task or "not that")
    tools = [tool(lambda: RESULTS.get(result, ""), name="look")]
    model = COMPATIBLE[protocol]("m", base_url=server.url, max_retries=0)
    return Agent("a", model=model, tools=tools, middleware=[guard])


async def converse(client, case, server):
    answer = await client.say(case.text, case.file)
    assert bool(answer) == (not case.told), client.said
    if not isinstance(client, Library):
        assert all(words in client.said for words in case.told), client.said
        assert "127.0.0.1" not in client.said
    assert not (case.is_unsent and server.requests)
    for _ in range(2):
        assert await client.say("Next") == "Fine", client.said
    sent = json.dumps(server.requests[-1].json)
    assert "FORBIDDEN" not in sent
    if case.result and not isinstance(client, OpenAI):  # whose client gets no calls
        assert sent.count('"look"') + sent.count("a called look") == 2  # the tool, and its call


def table():
    """The quick tests have one route and protocol for a case, and the slow ones have the rest."""
    for row, name in enumerate(CASES):
        for column, route in enumerate((Runs, OpenAI, Vercel, AGUI, Library)):
            for number, protocol in enumerate(COMPATIBLE):
                marks = [pytest.mark.slow] * ((row % 5, row % 3) != (column, number))
                label = f"{name}-{route.__name__}-{protocol}"
                if (name, route) != ("over the limit", Library):
                    yield pytest.param(CASES[name], route, protocol, id=label, marks=marks)


@pytest.mark.parametrize(("case", "route", "protocol"), list(table()))
async def test_the_next_plain_message_works(case, route, protocol):
    with Server(provider) as server:
        agent = agent_for(server, protocol, case.result)
        async with (app := App(agent, max_body_bytes=LIMIT)).lifespan():
            await converse(route(agent if route is Library else app), case, server)


@pytest.mark.parametrize("name", ["heic", "refused image", "long task", "filtered", "long result"])
@pytest.mark.parametrize("kind", ["sequential", "handoff", "chat"])
async def test_it_works_in_a_team_and_a_chat_too(name, kind):
    with Server(provider) as server:
        agent = agent_for(server, "messages", CASES[name].result)
        node = (
            Team([agent], kind)
            if kind != "chat"
            else GroupChatManager(GroupChat([agent], max_turns=1))
        )
        await converse(Library(node), CASES[name], server)


def files_sent(request):
    return [f.name for f in (GOOD, HUGE, GIF, PDF) if encoded(f.data) in json.dumps(request.json)]


@pytest.mark.parametrize("protocol", COMPATIBLE)
async def test_only_the_refused_file_is_left_out_and_it_is_not_sent_again(protocol):
    history = [Message("user", "Keep", files=[GOOD]), Message("assistant", "Seen")]
    with Server(provider) as server:
        agent = agent_for(server, protocol, "huge")
        history += (await agent.run("fetch", history=history)).messages
        await agent.run("Next", history=history)
    good, both = ["good.png"], ["good.png", "huge.png"]
    assert list(map(files_sent, server.requests)) == [good, both, good, good]
    assert '[image/png \\"huge.png\\", not shown]' in json.dumps(server.requests[-1].json)


async def test_images_that_pile_up_go_oldest_first():
    def at_most_four(request):
        is_too_many = json.dumps(request.json).count('"base64"') > 4
        return refusal(413, "Request too large") if is_too_many else provider(request)

    shots = [File(PNG + bytes([n]), "image/png", name=f"{n}.png") for n in range(8)]
    history = [m for f in shots for m in (Message("user", files=[f]), Message("assistant", "Ok"))]
    with Server(at_most_four) as server:
        await agent_for(server, "messages").run("Next", history=history)
    sent = json.dumps(server.requests[-1].json)
    assert [encoded(shot.data) in sent for shot in shots] == [False] * 4 + [True] * 4


@pytest.mark.parametrize("is_the_users", [False, True])
async def test_an_image_before_a_handoff_to_a_model_that_cannot_see_is_a_note(is_the_users):
    def blind(request):
        has_image = bool(files_sent(request))
        return refusal(400, "image input is not supported") if has_image else provider(request)

    replies = [*[ToolCall("look")] * (not is_the_users), ToolCall("transfer_to_a")]
    front = scripted("front", *replies, tools=[tool(lambda: GOOD, name="look")])
    with Server(blind) as server:
        team = Team([front, agent := agent_for(server, "chat")], "handoff")
        assert (await team.run("Go", files=[GOOD] * is_the_users)).output == "Seen"
        assert "not shown]" in str(server.requests[-1].json)
        with pytest.raises(ModelError) as caught:
            await agent.run("Go", files=[GOOD])
    assert "'good.png' (image/png): it reads only text" in caught.value.advice


async def test_a_task_that_was_refused_and_then_passes_is_history_again():
    verdicts = iter([False, True, True])
    agent = scripted("a", *["Ok"] * 3, middleware=[InputGuard(lambda ctx, task: next(verdicts))])
    async with (app := App(agent)).lifespan():
        client = OpenAI(app)
        await client.say("Once")
        client.messages.clear()
        await client.say("Once")
        await client.say("Next")
    assert [m.content for m in agent.model.requests[-1].messages] == ["Once", "Ok", "Next"]


def picky():
    def check(ctx, task):
        return not any(b"bad" in file.data for file in ctx.files) or "Not that file."

    return scripted("a", *["Ok"] * 9, middleware=[InputGuard(check)])


@pytest.mark.parametrize("order", [1, -1])
async def test_two_chats_with_the_same_words_keep_their_own_turns(order):
    async with (app := App(agent := picky())).lifespan():
        chats = {data: OpenAI(app) for data in (b"good", b"bad")[::order]}
        for data, client in chats.items():
            await client.say("Sum it up", ("a.txt", "text/plain", data))
        for data, client in chats.items():
            await client.say("Next")
            assert len(agent.model.requests[-1].messages) == (3 if data == b"good" else 1)


@pytest.mark.parametrize("reply", [None, "", "Error: Not that file."])
async def test_a_refused_task_stays_out_however_the_client_keeps_its_history(reply):
    async with (app := App(agent := picky())).lifespan():
        await (client := OpenAI(app)).say("Hello")
        await client.say("Sum it up", ("a.txt", "text/plain", b"bad"))
        del client.messages[:2]
        client.messages += [] if reply is None else [{"role": "assistant", "content": reply}]
        await client.say("Next")
    assert [message.content for message in agent.model.requests[-1].messages] == ["Next"]


async def test_a_stored_history_says_itself_that_a_reply_was_filtered():
    with Server(provider) as server:
        history = (await agent_for(server, "chat").run("HALTED")).messages
        stored = [Message.from_dict(message.to_dict()) for message in history]
        assert (await agent_for(server, "chat").run("Next", history=stored)).output == "Fine"


async def test_a_filtered_request_is_not_repeated_in_each_later_turn():
    with Server(provider) as server:
        client = Library(agent_for(server, "chat", "vile"))
        for text in ("fetch", "Next", "Next", "Next"):
            await client.say(text)
    assert ["VILE" in str(request.json) for request in server.requests[-3:]] == [False] * 3


async def test_a_chat_goes_on_after_one_members_turn_is_refused_by_anothers_provider():
    with Server(provider) as server:
        members = [scripted("rude", "VILE", "Next", "Next"), agent_for(server, "chat")]
        client = Library(GroupChatManager(GroupChat(members, max_turns=2)))
        assert [await client.say(text) for text in ("Hi", "And?", "So?")] == ["", "Fine", "Fine"]
    assert "So?" in str(server.requests[-1].json)


async def test_the_user_is_not_blamed_for_a_task_that_a_model_wrote():
    with Server(provider) as server:
        lead = scripted("lead", ToolCall("a", {"task": "VILE"}), tools=[agent_for(server, "chat")])
        async with (app := App(lead)).lifespan():
            await (client := AGUI(app)).say("Innocent")
    assert "Innocent" in str(client.messages) and "ask otherwise" in client.said


@pytest.mark.parametrize("route", [Vercel, AGUI])
async def test_the_calls_of_a_turn_whose_task_was_refused_stay_known(route):
    first = scripted("a", ToolCall("look"), "Paid", "Ok", tools=[tool(lambda: "paid", name="look")])
    second = scripted("b", "", "Ok", middleware=[InputGuard(lambda ctx, task: "BAD" not in task)])
    async with (app := App(Team([first, second]))).lifespan():
        await (client := route(app)).say("BAD")
        await client.say("Next")
    seen = str(first.model.requests[-1].messages)
    assert "paid" in seen and "BAD" not in seen


async def test_a_file_of_the_servers_own_is_not_named_to_a_client():
    async def consult(ctx: ToolContext) -> str:
        return (await ctx.run(inner, "Read", files=[HUGE])).output

    with Server(provider) as server:
        inner = agent_for(server, "chat")
        async with (app := App(scripted("b", ToolCall("consult"), tools=[consult]))).lifespan():
            await (client := Runs(app)).say("Go")
    assert "failed with ModelError" in client.said and "huge.png" not in client.said


@pytest.mark.parametrize("name", ["BudgetExceeded", "RunTimeout", "Cancelled", "ReplicaLost"])
async def test_an_exception_that_only_has_the_name_of_a_plain_one_is_hidden(name):
    async with (app := App(scripted("a", type(name, (Exception,), {})("secret")))).lifespan():
        for route in (Runs, Vercel, AGUI):
            app_says = route(app)
            await app_says.say("Go")
            assert "secret" not in app_says.said and "failed with" in app_says.said


@pytest.mark.parametrize("size", [1, 7, 1000, 100_000])
def test_a_body_sheds_a_file_that_can_never_fit_and_then_the_oldest(size):
    def fitted(*lengths):
        urls = [f"data:a/b;base64,{'ab/c' * (length // 4)}" for length in lengths]
        whole, body = json.dumps(urls).replace("/", "\\/").encode(), bytearray()
        shedder = Shedder(body, 10_000)
        assert all(shedder.add(whole[i : i + size]) for i in range(0, len(whole), size))
        assert shedder.end()
        return [
            url == sent or url.removesuffix(SHED)
            for url, sent in zip(json.loads(body), urls, strict=True)
        ]

    gone = "data:a/b;base64,"
    assert fitted(2000, 30_000, 2000) == [True, gone, True]
    assert fitted(*[3000] * 8) == [gone] * 6 + [True] * 2
