from openai import AsyncOpenAI


def build(url, agents):
    return [AsyncOpenAI(base_url=url, api_key="none")] * agents


async def read(client, reader):
    messages = [{"role": "user", "content": "go"}]
    stream = await client.chat.completions.create(model="bench", messages=messages, stream=True)
    async with stream:
        async for chunk in stream:
            if chunk.choices and await reader(chunk.choices[0].delta.content):
                break
