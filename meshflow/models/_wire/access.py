"""Where a model's requests go, which provider that is, and the key that they carry."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Mapping
from urllib.parse import quote

import attrs
import httpx2

from meshflow._http.urls import endpoint
from meshflow._util import checks
from meshflow._util.environment import environment
from meshflow.models._profiles import PROFILES, UNKNOWN, Profile, Protocol, profile_at
from meshflow.models._wire.ollama import OLLAMA_PORT, ollama_url

_PATHS: dict[Protocol, str] = {
    "chat": "/chat/completions",
    "responses": "/responses",
    "messages": "/v1/messages",
    "gemini": "/models/{model}:streamGenerateContent",
}
_CLAUDE_IN_PATH = "/models/{model}:streamRawPredict"
_TITLES = {"messages": "the Messages protocol", "gemini": "Gemini's protocol"}

_API_PATH = re.compile(r"/(openai|anthropic|publishers)(/|$)|/v\d+/?$")
_JWT = re.compile(r"eyJ[\w-]*\.[\w-]+\.[\w-]*")
_CREDENTIAL = re.compile(r"auth|key|token", re.IGNORECASE)


@attrs.frozen(repr=False)
class Access:
    """The URL of a model's requests, its provider's profile, and where to look for its key."""

    profile: Profile
    url: httpx2.URL
    path: str
    """The end of the URL's path, which the protocol defines."""
    _protocol: Protocol
    _sources: tuple[Profile, ...]
    """The profiles whose environment variables may hold the key, in the order to try them."""
    _named: Profile
    """The provider that the model was given, or else the one that defines its protocol."""

    @classmethod
    def find(
        cls,
        provider: str | None,
        default: str,
        base_url: str | None,
        protocol: Protocol,
        model: str,
    ) -> Access:
        """Work out the URL and the profile for the requests of `model` over `protocol`.

        With no `provider`, this reads the environment variables of the provider `default`, and
        picks the profile by the URL's host.
        """
        name = default if provider is None else checks.choice("provider", provider, PROFILES)
        source, setting = PROFILES[name], "base_url"
        if not base_url:
            setting, base_url = source.url_variable, _usual_url(name, protocol)
        url, profile = endpoint(setting, base_url, ""), source
        if provider is None:
            profile = PROFILES["ollama"] if url.port == OLLAMA_PORT else profile_at(url.host)
        if source.other_paths and setting != "base_url":
            others = source.other_paths.get("messages" if protocol == "messages" else "openai")
            url = url.copy_with(path=re.sub(f"({others})/?$", "", url.path) or "/")
        path = _CLAUDE_IN_PATH if protocol == "messages" and profile.in_google else _PATHS[protocol]
        path = path.format(model=quote(model.removeprefix("models/"), safe="@"))
        is_root = setting != "base_url" and source.variable_is_root
        usual = ""
        if url.path == "/" or (is_root and not _API_PATH.search(url.path)):
            known = PROFILES[default] if profile is UNKNOWN and protocol == "gemini" else profile
            usual = _filled_in(known.path_of(protocol, model) or "", known)
        url = endpoint(setting, str(url), usual + path)
        if protocol == "responses" and profile.chat_only_path:
            url = url.copy_with(path=re.sub(profile.chat_only_path, "", url.path))
        sources = tuple(each for each in (source, profile) if _is_at(each, url))
        return cls(profile, url, path, protocol, sources, source)

    @property
    def may_log_in(self) -> bool:
        """Like a key from the environment, the process's Google token goes only to its provider."""
        return any(source.in_google for source in self._sources)

    def credentials(self, api_key: str | None, headers: Mapping[str, str]) -> dict[str, str]:
        """The headers that say who is asking. The user's own `headers` will be laid over them."""
        source, is_token = (self._named if self._named in self._sources else UNKNOWN), False
        if api_key is None:
            source, variable = self._find_key()
            api_key, is_token = environment(variable), variable == source.token_variable
        if not api_key:
            return {}
        extra = {name: environment(variable) for name, variable in source.header_variables.items()}
        extra = {name: value for name, value in extra.items() if value}
        header = self.profile.key_header
        if self._protocol == "gemini" and not self.profile.in_google:
            return {"x-goog-api-key": api_key}
        # Azure takes a key in its own header, but an Entra token only as a bearer token.
        is_token |= bool(_JWT.fullmatch(api_key)) or _has_authorization(headers)
        if is_token or header == "Authorization":
            return {"Authorization": f"Bearer {api_key}", **extra}
        if self._protocol == "messages":
            extra["x-api-key"] = api_key
        return {header: api_key, **extra}

    def _find_key(self) -> tuple[Profile, str]:
        for source in self._sources:
            for variable in (source.token_variable, *source.key_variables):
                if variable and environment(variable):
                    return source, variable
        return UNKNOWN, ""

    def missing_key(self, headers: httpx2.Headers) -> str | None:
        """What to tell the user, if a provider's own server would get no credentials."""
        if not self.profile.key_variables or profile_at(self.url.host) is not self.profile:
            return None
        if self.url.userinfo or self.url.query or has_credential(headers):
            return None
        return (
            f"set {self.profile.key_variables[0]}, "
            f"or set {self._named.url_variable} to use another server"
        )

    def advice_on_key(self, headers: httpx2.Headers) -> str:
        """What to add to a refusal for want of a key, if none is sent."""
        if has_credential(headers):
            return ""
        return (
            " (no key was sent: pass api_key=, since a key in the environment goes only to its "
            f"provider, or to the address in a variable such as {self._named.url_variable})"
        )


def has_credential(headers: Mapping[str, str]) -> bool:
    return any(map(_CREDENTIAL.search, headers))


def _is_at(profile: Profile, url: httpx2.URL) -> bool:
    """Whether `url` is the provider's own, or at the address in the provider's own variable."""
    if url.scheme == "https" and url.port is None and profile_at(url.host) is profile:
        return True
    for address in (profile.origin, environment(profile.url_variable)):
        with contextlib.suppress(httpx2.InvalidURL):
            if ((own := httpx2.URL(address)).scheme, own.netloc) == (url.scheme, url.netloc):
                return True
    return False


def _usual_url(name: str, protocol: Protocol) -> str:
    profile = PROFILES[name]
    if url := environment(profile.url_variable):
        return ollama_url(url) if profile.bare_host else url
    if not profile.origin:
        raise ValueError(f"{name} needs your address: set {profile.url_variable}, or pass base_url")
    if profile.path_of(protocol, "") is None:
        raise ValueError(
            f"{name} is not known to speak {_TITLES[protocol]}: use OpenAIChat, or pass base_url"
        )
    region = _filled_in("{region}", profile).lower() if profile.variables else ""
    return profile.origins.get(region) or profile.origin.format(region=region)


def _filled_in(template: str, profile: Profile) -> str:
    """Put the user's region and project into a part of an address."""

    def value_of(match: re.Match[str]) -> str:
        variables = profile.variables[what := match[1]]
        variable = next(filter(environment, variables), variables[0])
        value = environment(variable).lower() or (profile.region if what == "region" else "")
        if not value:
            raise ValueError(f"this provider needs your {what}: set {variable}, or pass base_url")
        if not re.fullmatch(r"[a-z0-9-]+" if what == "region" else r"\w[\w.:-]*", value, re.ASCII):
            raise ValueError(f"{variable} must be the name of a {what}, not {value[:100]!r}")
        return value

    return re.sub(r"\{(\w+)\}", value_of, template)


def _has_authorization(headers: Mapping[str, str]) -> bool:
    return any(str(name).strip().lower() == "authorization" for name in headers)
