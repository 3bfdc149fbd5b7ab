"""A module for each contestant, imported only in the environment that its `.txt` file pins.

`build(url, agents)` returns the jobs that together run that many agents at once: one team, or an
agent each. `await read(job, reader)` streams one job. It awaits `reader(text)` for each piece of
text, breaks when that returns true, and cleans up as the library's documentation says to.
"""

FRAMEWORKS = {
    "langgraph": "LangGraph",
    "pydantic_ai": "pydantic-ai",
    "openai_agents": "OpenAI Agents",
    "autogen": "AutoGen",
    "crewai": "CrewAI",
}
BASELINES = {"openai": "openai SDK", "httpx2": "bare httpx2", "aiohttp": "bare aiohttp"}
OURS = {"meshflow": "meshflow", "meshflow_fast": "meshflow, fast"}
TITLES = {**OURS, **FRAMEWORKS, **BASELINES}
