"""Checks a node and its members, and decides what a Team or a Crew does when one fails."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from meshflow._data.results import Result
from meshflow._nodes.node import Node, all_agents_of, check_nestable
from meshflow._steps.settings import NodeContext
from meshflow._util import checks


def check_identity(node: Node[Any]) -> None:
    checks.instance("description", node.description, str)
    if not checks.instance("name", node.name, str).strip():
        raise ValueError("name must not be blank")


def checked_members(members: Iterable[Node[Any]]) -> tuple[Node[Any], ...]:
    nodes = checks.each("agents", members, Node)  # type: ignore[type-abstract]
    if not nodes:
        raise ValueError("agents must have at least one member")
    return nodes


def agents_in(nodes: Iterable[Node[Any]]) -> dict[str | int, Any]:
    """The agents beneath `nodes`. Chunks and outputs go by name, so no two may share one."""
    agents: dict[str | int, Any] = {}
    for node in {id(node): node for node in nodes}.values():
        check_nestable(node)
        for name, agent in all_agents_of(node).items():
            known = agents.setdefault(name, agent)
            if known is not agent and known != agent:
                raise ValueError(f"two different agents are named {name!r}")
    return agents


def by_name(nodes: Iterable[Node[Any]]) -> dict[str, Node[Any]]:
    """For members that are chosen by name. Elsewhere, only agents need distinct names."""
    named: dict[str, Node[Any]] = {}
    for node in nodes:
        known = named.setdefault(node.name, node)
        if known is not node and known != node:
            raise ValueError(f"two different members are named {node.name!r}; give each a name=")
    return named


def name_after(nodes: Iterable[Node[Any]]) -> str:
    """A composite's default name. It is in chunks and prompts, so it is kept short."""
    names = list(dict.fromkeys(node.name for node in nodes))
    if len(names) > 4:
        names[3:] = [f"{len(names) - 3} more"]
    return "+".join(names)[:100]


def error_policy(value: str) -> str:
    return checks.choice("on_error", value, ("cancel", "continue"))


def answers_among(ctx: NodeContext, results: Iterable[Result[Any] | None]) -> list[Result[Any]]:
    """The results that have an answer. If all failed, the earliest failure is raised."""
    given = [result for result in results if result is not None]
    if answers := [result for result in given if result.fatal_error is None]:
        return answers
    raise ctx.earliest([result.fatal_error for result in given if result.fatal_error is not None])
