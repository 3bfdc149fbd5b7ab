from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider


def build(url, agents):
    model = OpenAIChatModel("bench", provider=OpenAIProvider(base_url=url, api_key="none"))
    return [Agent(model, name=f"agent{number}") for number in range(agents)]


async def read(agent, reader):
    async with agent.run_stream("go") as result:
        # By default it holds tokens back for 0.1 s, which no other contestant does.
        async for text in result.stream_text(delta=True, debounce_by=None):
            if await reader(text):
                break
