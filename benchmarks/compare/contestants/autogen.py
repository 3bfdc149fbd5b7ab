from contextlib import aclosing

from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.messages import ModelClientStreamingChunkEvent
from autogen_core import CancellationToken
from autogen_ext.models.openai import OpenAIChatCompletionClient

MODEL_INFO = {
    "family": "unknown",
    "function_calling": False,
    "json_output": False,
    "structured_output": False,
    "vision": False,
}


def build(url, agents):
    client = OpenAIChatCompletionClient(
        model="bench", base_url=url, api_key="none", model_info=MODEL_INFO
    )
    return [
        AssistantAgent(f"agent{number}", client, model_client_stream=True)
        for number in range(agents)
    ]


async def read(agent, reader):
    token = CancellationToken()
    async with aclosing(agent.run_stream(task="go", cancellation_token=token)) as events:
        try:
            async for event in events:
                is_text = isinstance(event, ModelClientStreamingChunkEvent)
                if is_text and await reader(event.content):
                    break
        finally:
            token.cancel()
