from crewai import LLM, Agent, Crew, Task


def build(url, agents):
    def crew(name):
        model = LLM(model="bench", provider="openai", base_url=url, api_key="none")
        agent = Agent(role=name, goal="Answer", backstory="None", llm=model)
        task = Task(description="go", expected_output="Words", agent=agent)
        return Crew(agents=[agent], tasks=[task], stream=True, tracing=False)

    # One crew cannot end with several parallel tasks, so each agent has a crew of its own.
    return [crew(f"agent{number}") for number in range(agents)]


async def read(crew, reader):
    async with await crew.akickoff() as chunks:
        async for chunk in chunks:
            if await reader(chunk.content):
                break
