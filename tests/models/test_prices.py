import subprocess
import sys

import httpx2
import pytest

from meshflow import Agent, Budget, Usage
from meshflow.models import AnthropicMessages, OpenAIChat, OpenAIResponses, Price
from meshflow.models._wire import prices
from tests.support.server import answer

pytest.importorskip("genai_prices")

USAGE = Usage(input_tokens=1000, cached_tokens=400, output_tokens=100)
GPT_4O = Price(input=2.5, cached_input=1.25, output=10)


@pytest.mark.parametrize(
    ("model", "price"),
    [
        (OpenAIChat("gpt-4o-2024-08-06", base_url="https://api.openai.com/v1"), GPT_4O),
        (OpenAIResponses("gpt-4o", base_url="https://me:pw@API.openai.com:443/v1?a=b"), GPT_4O),
        (
            AnthropicMessages("claude-haiku-4-5", base_url="https://api.anthropic.com"),
            Price(input=1, cached_input=0.1, output=5),
        ),
    ],
)
def test_a_providers_own_model_has_its_list_price(model, price):
    assert model._cost(USAGE) == pytest.approx(price.cost(USAGE))
    assert model._cost(Usage()) == 0


@pytest.mark.parametrize(
    ("name", "url"),
    [
        ("gpt-4o", "http://127.0.0.1:8080/v1"),
        ("gpt-4o", "https://localhost/v1"),
        ("gpt-4o", "https://api.openai.com.example.org/v1"),
        ("no-such-model", "https://api.openai.com/v1"),
    ],
)
def test_any_other_has_none(name, url):
    assert OpenAIChat(name, base_url=url)._cost(USAGE) is None


def test_your_own_price_wins():
    assert OpenAIChat("gpt-4o", price=Price(input=0, output=1e6))._cost(USAGE) == 100


def test_without_the_extra_no_price_is_known(monkeypatch):
    monkeypatch.setattr(prices, "_installed", lambda: False)
    assert OpenAIChat("gpt-4o")._cost(USAGE) is None


@pytest.mark.anyio
async def test_a_list_price_serves_a_budget_in_dollars():
    reply = b"".join(answer("a", "b").steps)

    async def body():
        yield reply

    transport = httpx2.MockTransport(lambda request: httpx2.Response(200, content=body()))
    async with httpx2.AsyncClient(transport=transport) as client:
        agent = Agent("a", model=OpenAIChat("gpt-4o", http_client=client))
        result = await agent.run("Hi", budget=Budget(cost_usd=1))
    assert result.usage.cost_usd == pytest.approx(GPT_4O.cost(result.usage))


def test_the_data_is_not_loaded_until_a_hosted_model_needs_it():
    script = (
        "import sys, meshflow; from meshflow.models import OpenAIChat; OpenAIChat('gpt-4o');"
        "OpenAIChat('gpt-4o', base_url='http://127.0.0.1')._cost(meshflow.Usage());"
        "assert 'genai_prices' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
