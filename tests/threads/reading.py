from tests.support.steering import until


async def turns(chat):
    return await chat["journal"].turns(chat["thread"], owner=chat["owner"])


async def statuses(chat):
    return [turn.status for turn in await turns(chat)]


async def once(chat, *expected):
    async def is_so():
        return await statuses(chat) == list(expected)

    await until(is_so)


def text_of(messages):
    return "\n".join(message.content for message in messages)
