"""All that differs between providers, as data. No other module knows a provider's host."""

from __future__ import annotations

import enum
import re
from collections.abc import Iterable, Mapping
from typing import Literal, TypeAlias, TypeVar

import attrs

from meshflow._data.files import COMMON_IMAGES

T = TypeVar("T")

Protocol: TypeAlias = Literal["chat", "responses", "messages", "gemini"]


class Quirk(enum.StrEnum):
    """A change to a request that a server needs. It is in a profile, or learnt from a refusal."""

    NO_SCHEMA = enum.auto()
    NO_STREAM_OPTIONS = enum.auto()
    NO_PARALLEL_FIELD = enum.auto()
    CANNOT_SEE = enum.auto()
    NO_PDFS = enum.auto()
    NO_FILES_IN_RESULTS = enum.auto()
    OTHER_CAP_FIELD = enum.auto()
    NO_ENCRYPTED_REASONING = enum.auto()
    NEEDS_REASONING_CONTENT = enum.auto()
    NEEDS_REASONING = enum.auto()
    NEEDS_THOUGHT_SIGNATURE = enum.auto()
    NO_FORCED_CHOICE = enum.auto()
    THINKS_UNASKED = enum.auto()
    SMALL_CAP = enum.auto()
    DROP_SIGNED_REASONING = enum.auto()
    NO_REASONING = enum.auto()
    NO_SOURCES = enum.auto()
    NO_SUMMARIES = enum.auto()
    NO_THINKING_BUDGET = enum.auto()


@attrs.frozen(kw_only=True)
class Profile:
    """A provider's address, its environment variables, and what it demands of a request.

    The defaults are for a server of which nothing is known, and so are the safest choices.

    Args:
        origin: Its scheme and host. Empty where each customer has their own.
        origins: Those of the regions that do not follow `origin`.
        variables: For `{region}` and `{project}` in an address, the variables that may hold each.
        region: The one to use if none is set.
        path: Where OpenAI's protocols are, under the origin.
        messages_path: The same for Anthropic's, or `None` if it is not known to speak that.
        gemini_path: The same for Google's.
        model_paths: A pattern for some of its models, and where OpenAI's protocols are for those.
        other_paths: For `messages` and for `openai`, a pattern for the paths that are dropped from
            `url_variable`, since that serves all its models.
        protocols: Patterns for its models, each with the protocol of a string that names one.
        chat_only_path: A pattern for a part of an address that Responses does without.
        hosts: A model at one of these, or at a subdomain, has this profile. `*` is any region.
        in_google: It takes the process's Google token, and has a model's name in the address.
        url_variable: Holds another address to use.
        variable_is_root: As in the provider's SDK, `path` is added to what that variable holds.
        bare_host: That variable may hold just a host or a port.
        key_variables: The first that is set holds the key.
        key_header: If it is not `Authorization`, which takes a bearer token.
        token_variable: Holds a bearer token to use in place of the key.
        header_variables: Headers that go along with the key, and the variable of each.
        telemetry_name: What OpenTelemetry's conventions call it.
        cap_field: Chat's field for `max_tokens`.
        call_id: A pattern for the ids that it takes back over Chat.
        required_choice: Chat's word for a `tool_choice` of any tool.
        images: The types of image that OpenAI's protocols take there.
        pdf_part: The type of part in which Chat takes a PDF. With none, only Responses does.
        skips_unseen: It cuts a long prompt, and skips images that a model cannot see, in silence.
        eager_arguments: It holds each value of a call's arguments back, unless it is asked not to.
        any_order: It takes roles in any order, and several system messages.
        strict_schemas: It enforces only OpenAI's strict subset of JSON Schema, and only if asked.
        schemas_with_tools: An output schema leaves its models free to call tools.
        ask_for_encrypted_reasoning: Responses gives that only on request.
        tools_need_responses: A pattern for the models whose tools Chat refuses.
        searches_over: The protocols on which it has a web search of its own.
        reports_cost: It says what a request has cost.
        price_list: Its id in genai-prices, if that does not know it by its address.
        levels: Patterns for its models, each with its levels of reasoning there.
        other_levels: Those of a model that no pattern knows.
        reasoning_object: Chat takes the level within `reasoning`.
        thinking_switch: Chat turns reasoning off with `thinking`, and not with a level.
        reasons_over_responses: Only Responses shows its models' reasoning.
        quirks: The changes to a request that it is known to need.
    """

    origin: str = ""
    origins: Mapping[str, str] = attrs.field(factory=dict, hash=False)
    variables: Mapping[str, tuple[str, ...]] = attrs.field(factory=dict, hash=False)
    region: str = ""
    path: str = ""
    messages_path: str | None = None
    gemini_path: str | None = None
    model_paths: tuple[tuple[str, str], ...] = ()
    other_paths: Mapping[str, str] = attrs.field(factory=dict, hash=False)
    protocols: tuple[tuple[str, Protocol], ...] = ()
    chat_only_path: str = ""
    hosts: tuple[str, ...] = ()
    in_google: bool = False
    url_variable: str = ""
    variable_is_root: bool = False
    bare_host: bool = False
    key_variables: tuple[str, ...] = ()
    key_header: str = "Authorization"
    token_variable: str = ""
    header_variables: Mapping[str, str] = attrs.field(factory=dict, hash=False)
    telemetry_name: str = ""
    cap_field: str = "max_tokens"
    call_id: str = r".+"  # some gateways carry a signature in the id
    required_choice: str = "required"
    images: tuple[str, ...] = (*COMMON_IMAGES, "image/bmp", "image/tiff")
    pdf_part: str | None = "file"
    skips_unseen: bool = False
    eager_arguments: bool = False
    any_order: bool = False
    strict_schemas: bool = False
    schemas_with_tools: bool = False
    ask_for_encrypted_reasoning: bool = False
    tools_need_responses: str | None = None
    searches_over: tuple[Protocol, ...] = ()
    reports_cost: bool = False
    price_list: str = ""
    levels: tuple[tuple[str, str], ...] = ()
    other_levels: str = ""
    reasoning_object: bool = False
    thinking_switch: bool = False
    reasons_over_responses: bool = False
    quirks: tuple[Quirk, ...] = ()

    def path_of(self, protocol: Protocol, model: str) -> str | None:
        """Returns `None` if it is not known to speak `protocol`."""
        if protocol in ("messages", "gemini"):
            return self.messages_path if protocol == "messages" else self.gemini_path
        return row_for(model, self.model_paths) or self.path


def row_for(model: str, rows: Iterable[tuple[str, T]]) -> T | None:
    """Returns the value of the first row whose pattern is in the model's name."""
    return next((value for pattern, value in rows if re.search(pattern, model.lower())), None)


UNKNOWN = Profile(searches_over=("responses", "messages", "gemini"))

_OPENAI_ON_AWS = r"openai\.gpt-\d"
_ON_VERTEX = "/projects/{project}/locations/{region}"

_LIKE_OPENAI = Profile(
    cap_field="max_completion_tokens",
    call_id=r".{1,40}",
    images=COMMON_IMAGES,
    any_order=True,
    strict_schemas=True,
    schemas_with_tools=True,
    tools_need_responses=r"gpt-(5\.([6-9]|\d\d)|[6-9])\b",
    searches_over=("responses", "messages"),
    reasons_over_responses=True,
)

PROFILES = {
    "openai": attrs.evolve(
        _LIKE_OPENAI,
        origin="https://api.openai.com",
        path="/v1",
        hosts=("api.openai.com",),
        url_variable="OPENAI_BASE_URL",
        key_variables=("OPENAI_API_KEY",),
        header_variables={
            "OpenAI-Organization": "OPENAI_ORG_ID",
            "OpenAI-Project": "OPENAI_PROJECT_ID",
        },
        telemetry_name="openai",
    ),
    "anthropic": Profile(
        origin="https://api.anthropic.com",
        path="/v1",
        messages_path="",
        hosts=("api.anthropic.com",),
        url_variable="ANTHROPIC_BASE_URL",
        key_variables=("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"),
        telemetry_name="anthropic",
        eager_arguments=True,
        any_order=True,
        schemas_with_tools=True,
        searches_over=("messages",),
    ),
    "azure": attrs.evolve(
        _LIKE_OPENAI,
        path="/openai/v1",
        messages_path="/anthropic",
        hosts=("openai.azure.com", "services.ai.azure.com", "cognitiveservices.azure.com"),
        url_variable="AZURE_OPENAI_ENDPOINT",
        variable_is_root=True,
        chat_only_path=r"/deployments/[^/]+",
        key_variables=("AZURE_OPENAI_API_KEY",),
        key_header="api-key",
        token_variable="AZURE_OPENAI_AD_TOKEN",
        telemetry_name="azure.ai.openai",
        pdf_part=None,
        ask_for_encrypted_reasoning=True,
    ),
    "bedrock": Profile(
        origin="https://bedrock-mantle.{region}.api.aws",
        variables={"region": ("AWS_REGION", "AWS_DEFAULT_REGION")},
        path="/v1",
        messages_path="/anthropic",
        model_paths=((rf"{_OPENAI_ON_AWS}|xai\.|google\.gemma-4", "/openai/v1"),),
        other_paths={
            "messages": "(/openai|/anthropic)?/v1",
            "openai": "/anthropic(/v1)?|(?<!/openai)/v1",
        },
        protocols=((r"anthropic\.", "messages"), (_OPENAI_ON_AWS, "responses")),
        hosts=("bedrock-mantle.*.api.aws",),
        url_variable="AWS_BEDROCK_BASE_URL",
        variable_is_root=True,
        key_variables=("AWS_BEARER_TOKEN_BEDROCK",),
        telemetry_name="aws.bedrock",
        images=COMMON_IMAGES,
        ask_for_encrypted_reasoning=True,
        price_list="aws",
    ),
    "deepseek": Profile(
        origin="https://api.deepseek.com",
        messages_path="/anthropic",
        hosts=("api.deepseek.com",),
        url_variable="DEEPSEEK_BASE_URL",
        key_variables=("DEEPSEEK_API_KEY",),
        telemetry_name="deepseek",
        other_levels="none low high max",
        thinking_switch=True,
        quirks=(Quirk.NEEDS_REASONING_CONTENT,),
    ),
    "gemini": Profile(
        origin="https://generativelanguage.googleapis.com",
        path="/v1beta/openai",
        gemini_path="/v1beta",
        protocols=(("", "gemini"),),
        hosts=("generativelanguage.googleapis.com",),
        url_variable="GEMINI_BASE_URL",
        key_variables=("GOOGLE_API_KEY", "GEMINI_API_KEY"),
        telemetry_name="gcp.gemini",
        images=(*COMMON_IMAGES, "image/heic", "image/heif"),
        pdf_part="image_url",
        searches_over=("gemini",),
        quirks=(Quirk.NEEDS_THOUGHT_SIGNATURE,),
    ),
    "groq": Profile(
        origin="https://api.groq.com",
        path="/openai/v1",
        hosts=("api.groq.com",),
        url_variable="GROQ_BASE_URL",
        variable_is_root=True,
        key_variables=("GROQ_API_KEY",),
        telemetry_name="groq",
        levels=(("qwen3", "none default"), ("llama|kimi", "")),
        cap_field="max_completion_tokens",
    ),
    "mistral": Profile(
        origin="https://api.mistral.ai",
        path="/v1",
        hosts=("mistral.ai",),
        url_variable="MISTRAL_BASE_URL",
        key_variables=("MISTRAL_API_KEY",),
        telemetry_name="mistral_ai",
        call_id=r"[A-Za-z0-9]{9}",
        required_choice="any",
        pdf_part="document_url",
        levels=(("magistral", ""),),
        other_levels="none high",
        quirks=(Quirk.NO_STREAM_OPTIONS,),
    ),
    "moonshot": Profile(
        origin="https://api.moonshot.ai",
        path="/v1",
        messages_path="/anthropic",
        hosts=("api.moonshot.ai", "api.moonshot.cn"),
        url_variable="MOONSHOT_BASE_URL",
        key_variables=("MOONSHOT_API_KEY",),
        telemetry_name="moonshot_ai",
        levels=((r"kimi-k2\.[56]", "none"), ("kimi-k2|moonshot-v1", "")),
        other_levels="low high max",
        thinking_switch=True,
        quirks=(Quirk.NEEDS_REASONING_CONTENT,),
    ),
    "ollama": Profile(
        origin="http://127.0.0.1:11434",
        path="/v1",
        messages_path="",
        url_variable="OLLAMA_HOST",
        bare_host=True,
        telemetry_name="ollama",
        skips_unseen=True,
        quirks=(Quirk.NEEDS_REASONING, Quirk.NO_PDFS, Quirk.NO_FILES_IN_RESULTS),
    ),
    "openrouter": Profile(
        origin="https://openrouter.ai",
        path="/api/v1",
        messages_path="/api",
        hosts=("openrouter.ai",),
        url_variable="OPENROUTER_BASE_URL",
        key_variables=("OPENROUTER_API_KEY",),
        telemetry_name="openrouter",
        searches_over=("chat", "responses", "messages"),
        reports_cost=True,
        other_levels="none low medium high max",
        reasoning_object=True,
    ),
    "vertex": Profile(
        origin="https://{region}-aiplatform.googleapis.com",
        origins={
            "global": "https://aiplatform.googleapis.com",
            "us": "https://aiplatform.us.rep.googleapis.com",
            "eu": "https://aiplatform.eu.rep.googleapis.com",
        },
        variables={
            "region": ("GOOGLE_CLOUD_LOCATION", "CLOUD_ML_REGION"),
            "project": ("GOOGLE_CLOUD_PROJECT", "ANTHROPIC_VERTEX_PROJECT_ID"),
        },
        region="global",
        path=f"/v1{_ON_VERTEX}/endpoints/openapi",
        messages_path=f"/v1{_ON_VERTEX}/publishers/anthropic",
        gemini_path=f"/v1beta1{_ON_VERTEX}/publishers/google",
        protocols=(("claude", "messages"), ("^(models/)?[^/]+$", "gemini")),
        hosts=(
            "aiplatform.googleapis.com",
            "*-aiplatform.googleapis.com",
            "aiplatform.*.rep.googleapis.com",
        ),
        in_google=True,
        url_variable="GOOGLE_VERTEX_BASE_URL",
        variable_is_root=True,
        telemetry_name="gcp.vertex_ai",
        searches_over=("messages", "gemini"),
    ),
    "xai": Profile(
        origin="https://api.x.ai",
        path="/v1",
        hosts=("api.x.ai",),
        url_variable="XAI_BASE_URL",
        key_variables=("XAI_API_KEY",),
        telemetry_name="x_ai",
        searches_over=("responses",),
        ask_for_encrypted_reasoning=True,
    ),
}


def claude_version(name: str) -> tuple[int, int]:
    """That of the model `name` at any provider, or zeros if it is not Claude."""
    found = re.search(r"claude-(?:[a-z]+-)?(\d{1,2})(?:[-.](\d{1,2}))?(?!\d)", name.lower())
    return (int(found[1]), int(found[2] or 0)) if found else (0, 0)


def quirks_of(name: str) -> set[Quirk]:
    """Those that the model `name` is known to have, at any provider."""
    since = {Quirk.THINKS_UNASKED: (5, 0), Quirk.NO_FORCED_CHOICE: (5, 5)}
    return {quirk for quirk, version in since.items() if claude_version(name) >= version}


def profile_at(host: str) -> Profile:
    dotted = "." + host.removesuffix(".")
    for profile in PROFILES.values():
        if any(_is_under(dotted, known) for known in profile.hosts):
            return profile
    return UNKNOWN


def _is_under(dotted: str, known: str) -> bool:
    before, star, after = known.partition("*")
    if not dotted.endswith(after if star else f".{known}"):
        return False
    return not star or bool(re.search(rf"\.{re.escape(before)}[a-z0-9-]+$", dotted[: -len(after)]))
