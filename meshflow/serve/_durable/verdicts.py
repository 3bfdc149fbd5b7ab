"""Who may answer a call, and what their answer amounts to."""

from __future__ import annotations

from starlette.exceptions import HTTPException
from starlette.requests import Request

from meshflow._data.verdicts import check_verdict
from meshflow._journal.rows import Question
from meshflow._journal.served_queries import RunRow
from meshflow._util.awaitables import settled
from meshflow._util.json_values import require_shallow
from meshflow.serve._config import Config
from meshflow.serve._runs.journal_table import ServedRuns
from meshflow.serve._web.bodies import Answer, reading

_VERDICTS = (
    "the answer to a tool's call must be true, false or the reason for a denial, "
    "and cannot change its arguments"
)


async def authorised_verdicts(
    config: Config,
    served: ServedRuns,
    request: Request,
    caller: str,
    run: RunRow,
    answers: list[Answer],
    *,
    only_pending: bool,
) -> dict[str, object]:
    """By call id. Each call is the journal's: a client says only which one it means.

    With `only_pending`, an answer that comes too late is left out, and so needs no right.
    """
    asked = {pair[0].call_id: pair for pair in await served.questions(run)}
    verdicts: dict[str, object] = {}
    for answer in answers:
        if answer.call_id not in asked:
            raise HTTPException(404, "the run has not asked about this call")
        question, is_pending = asked[answer.call_id]
        if only_pending and (run.is_stopped or not is_pending):
            continue
        if not await _may_answer(config, request, caller, run, question):
            raise HTTPException(403, "you may not answer this call")
        verdict = answer.for_question if question.is_ask else answer.for_tool
        if not (question.is_ask or isinstance(verdict, bool | str)):
            raise HTTPException(422, _VERDICTS)
        with reading("answer"):
            require_shallow("it", verdict)
            if not question.is_ask:
                check_verdict(verdict)
        if verdicts.setdefault(answer.call_id, verdict) != verdict:
            raise HTTPException(422, "one call has been given two different answers")
    return verdicts


async def _may_answer(
    config: Config, request: Request, caller: str, run: RunRow, question: Question
) -> bool:
    if config.may_answer is None:
        return config.owners_may_answer and caller == run.owner
    # Anything but `True` refuses, since the reason for a refusal would be truthy too.
    return await settled(config.may_answer(request, run.owner, question.call)) is True
