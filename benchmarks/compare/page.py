"""The results as Markdown."""

from benchmarks.compare.contestants import FRAMEWORKS, OURS, TITLES

START, END = "<!-- figures: written by python -m benchmarks.compare -->", "<!-- end of figures -->"

COST = {
    "Burst, μs a token": lambda r: f"{r['burst_us']:,.1f}",
    "Paced, μs a token": lambda r: f"{r['paced_us']:,.0f}",
    "Import, ms": lambda r: f"{r['import_ms']:,.0f}",
    "First reply, ms": lambda r: f"{r['first_reply_ms']:,.0f}",
    "Distributions": lambda r: str(len(r["distributions"])),
}
BEHAVIOUR = {
    "After `break`: tasks, connections": lambda r: f"{r['break_tasks']}, {r['break_connections']}",
    "After a timeout": lambda r: f"{r['timeout_tasks']}, {r['timeout_connections']}",
    "Stalled reader: growth, MB": lambda r: f"{r['stall_mb']:.1f}",
    "Stalled reader: CPU": lambda r: f"{r['stall_cpu']:.0%}",
    "Runs on trio": lambda r: "no" if r["trio_error"] else "yes",
}
RATIOS = {
    "CPU in a burst": "burst_us",
    "CPU when paced": "paced_us",
    "Import": "import_ms",
    "First reply": "first_reply_ms",
}
VERSIONS = {
    "meshflow": ["meshflow", "httpx2"],
    "meshflow_fast": ["meshflow", "httptools"],
    "langgraph": ["langgraph", "langchain-openai", "openai"],
    "pydantic_ai": ["pydantic-ai-slim", "openai"],
    "openai_agents": ["openai-agents", "openai"],
    "autogen": ["autogen-agentchat", "openai"],
    "crewai": ["crewai", "openai"],
    "openai": ["openai", "httpx2"],
    "httpx2": ["httpx2"],
    "aiohttp": ["aiohttp"],
}


def table(head, rows, align="--:"):
    lines = [head, ["---", *[align] * (len(head) - 1)], *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def by_contestant(results, columns):
    rows = [[TITLES[name], *(cell(r) for cell in columns.values())] for name, r in results.items()]
    return table(["", *columns], rows)


def shares(results, key):
    """The best framework, and for each kind of meshflow its share and that share's range."""
    best = min(FRAMEWORKS, key=lambda name: results[name][key])
    cells = [TITLES[best]]
    for own in OURS:
        rounds = zip(*(results[name]["samples"][key] for name in [own, *FRAMEWORKS]), strict=True)
        each = [ours / min(theirs) for ours, *theirs in rounds]
        share = results[own][key] / results[best][key]
        cells.append(f"{share:.2f} ({min(each):.2f} to {max(each):.2f})")
    return cells


def provenance(results):
    runs = {}
    for name, result in results.items():
        runs.setdefault((result["started"], result["machine"]), []).append(TITLES[name])
    return " ".join(
        f"{'All' if len(runs) == 1 else ', '.join(titles)} measured in one run "
        f"on {started[:10]}, on {machine}."
        for (started, machine), titles in runs.items()
    )


def figures(results):
    ratios = [[title, *shares(results, key)] for title, key in RATIOS.items()]
    versions = [
        [TITLES[name], ", ".join(f"{d} {r['distributions'][d]}" for d in VERSIONS[name])]
        for name, r in results.items()
    ]
    return "\n\n".join(
        [
            by_contestant(results, COST),
            table(
                ["As a share of the best framework's", "Which is", *OURS.values()], ratios, "---"
            ),
            by_contestant(results, BEHAVIOUR),
            table(["", "Versions"], versions, "---"),
            provenance(results),
        ]
    )


def rewrite(path, figures):
    before, rest = path.read_text(encoding="utf-8").split(START)
    _, after = rest.split(END)
    path.write_text(f"{before}{START}\n\n{figures}\n\n{END}{after}", encoding="utf-8")
