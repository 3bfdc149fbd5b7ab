from agents import Agent, OpenAIChatCompletionsModel, Runner
from openai import AsyncOpenAI


def build(url, agents):
    model = OpenAIChatCompletionsModel("bench", AsyncOpenAI(base_url=url, api_key="none"))
    return [Agent(f"agent{number}", model=model) for number in range(agents)]


async def read(agent, reader):
    result = Runner.run_streamed(agent, "go")
    async for event in result.stream_events():
        is_text = (
            event.type == "raw_response_event" and event.data.type == "response.output_text.delta"
        )
        if is_text and await reader(event.data.delta):
            result.cancel()  # its way to break: the loop must then run out by itself
