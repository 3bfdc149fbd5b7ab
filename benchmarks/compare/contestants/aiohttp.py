import json

import aiohttp


def build(url, agents):
    return [f"{url}/chat/completions"] * agents


async def read(url, reader):
    body = {"model": "bench", "messages": [{"role": "user", "content": "go"}], "stream": True}
    async with aiohttp.request("POST", url, json=body) as response:
        async for line in response.content:
            if line.startswith(b"data: {"):
                choices = json.loads(line[6:])["choices"]
                if choices and await reader(choices[0]["delta"].get("content")):
                    break
