from meshflow import Agent, Team
from meshflow.models import OpenAIChat


def build(url, agents):
    model = OpenAIChat("bench", base_url=url, api_key="none")
    return [Team([Agent(f"agent{number}", model=model) for number in range(agents)], "parallel")]


async def read(team, reader, **options):
    async with team.stream("go", **options) as stream:
        async for chunk in stream:
            if chunk.is_token and await reader(chunk.content):
                break
