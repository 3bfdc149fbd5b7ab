"""Reading token counts, under all the names that servers of OpenAI's protocols use. No I/O."""

from __future__ import annotations

from meshflow.models._wire.parser import token_count

_CACHED = (
    "prompt_tokens_details.cached_tokens",
    "input_tokens_details.cached_tokens",
    "prompt_cache_hit_tokens",  # DeepSeek
    "cached_tokens",  # Moonshot
    "num_cached_tokens",  # Mistral
    "cache_read_input_tokens",  # gateways to Claude
)
_WRITTEN = (
    "prompt_tokens_details.cache_write_tokens",
    "input_tokens_details.cache_write_tokens",
    "prompt_tokens_details.cache_creation_tokens",
    "prompt_tokens_details.cache_creation_input_tokens",
    "cache_creation_input_tokens",
)
_REASONING = (
    "completion_tokens_details.reasoning_tokens",
    "output_tokens_details.reasoning_tokens",
)


def read_usage(usage: object) -> dict[str, int | None]:
    """The counts in `usage`, by their names in `Usage`."""
    input = token_count(usage, "prompt_tokens", "input_tokens")
    output = token_count(usage, "completion_tokens", "output_tokens")
    cached, written = token_count(usage, *_CACHED), token_count(usage, *_WRITTEN)
    reasoning, total = token_count(usage, *_REASONING), token_count(usage, "total_tokens")

    # xAI and Gemini leave reasoning out of the output, and some gateways leave the cache out of the
    # input. Both are billed, and both are in the total.
    if input and total and (missing := total - input - (output or 0)) > 0:
        if output and missing == (cached or 0) + (written or 0) != reasoning:
            input += missing
        else:
            output = total - input
    elif output is not None and reasoning and reasoning > output and not total:
        output += reasoning
    return {
        "input_tokens": input,
        "output_tokens": output,
        "cached_tokens": cached,
        "cache_write_tokens": written,
    }
