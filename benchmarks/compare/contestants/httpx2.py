import json

import httpx2


def build(url, agents):
    return [httpx2.AsyncClient(base_url=url, timeout=None)] * agents


async def read(client, reader):
    body = {"model": "bench", "messages": [{"role": "user", "content": "go"}], "stream": True}
    async with client.stream("POST", "/chat/completions", json=body) as response:
        async for line in response.aiter_lines():
            if line.startswith("data: {"):
                choices = json.loads(line[6:])["choices"]
                if choices and await reader(choices[0]["delta"].get("content")):
                    break
