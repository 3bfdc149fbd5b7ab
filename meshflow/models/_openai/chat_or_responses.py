"""The model that a string names on a server of OpenAI's protocols."""

from __future__ import annotations

import re
from typing import Any

from meshflow._data.errors import ModelError
from meshflow._data.files import PDF, identified
from meshflow.models._base import Emit, Reply, Request
from meshflow.models._openai.chat import OpenAIChat, responses_advice
from meshflow.models._openai.responses import OpenAIResponses
from meshflow.models._wire.files import files_in
from meshflow.models._wire.model import share_quirks

# These quirks choose the protocol, and change nothing in a request.
_WITH_TOOLS, _WITHOUT_TOOLS = "responses with tools", "responses without tools"


class ChatOrResponses(OpenAIChat):
    """Speaks Chat, except for the requests that Chat is known to refuse in favour of Responses."""

    def __init__(self, name: str, **settings: Any) -> None:
        super().__init__(name, **settings)
        self._settings = settings

    async def generate(self, request: Request, emit: Emit) -> Reply:
        quirk = _WITH_TOOLS if request.tools else _WITHOUT_TOOLS
        models = self._profile.tools_need_responses
        is_listed = request.tools and models and re.match(models, self.name, re.IGNORECASE)
        has_pdf = self._profile.pdf_part is None and any(
            identified(file).media_type == PDF for file in files_in(request.messages)
        )
        if not (is_listed or has_pdf or quirk in self._learnt):
            try:
                return await super().generate(request, emit)
            except ModelError as error:
                if error.status_code is None or not str(error).endswith(
                    responses_advice(self.name)
                ):
                    raise
        responses = OpenAIResponses(self.name, **self._settings)
        share_quirks(responses)
        reply = await responses.generate(request, emit)
        if not has_pdf:
            self._learnt.add(quirk)
        return reply
