"""An App with threads, messages and retries, and its customers, who call it directly."""

import json
from contextlib import asynccontextmanager

import anyio

from meshflow.serve import App
from tests.serve.asgi import Call
from tests.serve.shop import user_of
from tests.support.steering import until

EVERYTHING = ("threads", "messages", "retry")


def desk_app(node, *, settings=None, **options):
    """The header `x-user` names the owner, and `boss` may answer too."""
    defaults = {
        "prepare": lambda request: {"owner": user_of(request), **(settings or {})},
        "enable": EVERYTHING if options.get("journal") else ["messages"],
    }
    if options.get("journal"):
        options["prepare_resume"] = lambda owner, run_id: dict(settings or {})
        defaults["may_answer"] = lambda request, owner, call: user_of(request) in (owner, "boss")
    return App(node, **defaults | options)


@asynccontextmanager
async def open_desk(node, **options):
    app, failure = desk_app(node, **options), None
    async with app.lifespan(), anyio.create_task_group() as tasks:
        try:
            yield Customer(app, tasks)
        except Exception as error:  # so that the group does not wrap it
            failure = error
        tasks.cancel_scope.cancel()
    if failure is not None:
        raise failure


class Reply(Call):
    @property
    def json(self):
        return json.loads(self.body)

    @property
    def id(self):
        return self.headers[b"x-run-id"].decode()

    @property
    def events(self):
        lines = self.body.decode().splitlines()
        return [json.loads(line[6:]) for line in lines if line.startswith("data: {")]

    async def run(self):
        self.ended = anyio.Event()
        await super().run()
        self.ended.set()
        return self

    async def end(self):
        with anyio.fail_after(20):
            await self.ended.wait()
        return self


class Customer:
    def __init__(self, app, tasks, name="ann"):
        self.app, self._tasks, self._name = app, tasks, name

    def named(self, name):
        return Customer(self.app, self._tasks, name)

    def _call(self, method, path, body):
        return Reply(self.app, method, path, body, [(b"x-user", self._name.encode())])

    async def call(self, method, path, body=None):
        with anyio.fail_after(20):
            return await self._call(method, path, body).run()

    async def open(self, method, path, body=None):
        """Returns once the response has begun."""
        self._tasks.start_soon((reply := self._call(method, path, body)).run)
        with anyio.fail_after(20):
            await reply.responded.wait()
        return reply

    async def say(self, task, thread="t", **body):
        return await self.call("POST", "/runs", {"task": task, "thread": thread, **body})

    async def attend(self, task, thread="t", **body):
        return await self.open("POST", "/runs", {"task": task, "thread": thread, **body})

    async def start(self, task, thread="t", **body):
        reply = await self.say(task, thread, background=True, **body)
        assert reply.status == 202, reply.body
        return reply.id

    async def tell(self, run_id, text, **body):
        return await self.call("POST", f"/runs/{run_id}/messages", {"text": text, **body})

    async def approve(self, run):
        body = {"call_id": run["pending"][0]["call_id"], "answer": True}
        return await self.call("POST", f"/runs/{run['id']}/answers", body)

    async def once(self, run_id, status):
        async def summary():
            found = (await self.call("GET", f"/runs/{run_id}")).json
            return found.get("status") == status and found

        return await until(summary)

    async def turns(self, *statuses, thread="t"):
        """Returns the thread's turns, once they have these statuses."""

        async def found():
            turns = (await self.call("GET", f"/threads/{thread}")).json.get("turns", ())
            return [turn["status"] for turn in turns] == list(statuses) and turns

        return await until(found)
