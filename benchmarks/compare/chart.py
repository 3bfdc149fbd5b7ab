"""The results as one SVG bar chart."""

from benchmarks.compare.contestants import BASELINES, OURS, TITLES

PANELS = {
    "burst_us": ("CPU in a burst", "μs a token"),
    "paced_us": ("CPU when paced", "μs a token"),
    "import_ms": ("Import and one agent", "ms"),
}
LEFT, TOP, PANEL, BAR, ROW = 145, 68, 230, 165, 27
OWN, PEER, BASELINE = "#0969da", "#6e7781", "#c3cad1"
INK, FAINT = "#1f2328", "#59636e"


def text(x, y, content, *, bold=False, fill=INK, anchor="start"):
    style = f'fill="{fill}" font-weight="{700 if bold else 400}" text-anchor="{anchor}"'
    return f'<text x="{x:.0f}" y="{y}" {style}>{content}</text>'


def draw(results):
    order = sorted(results, key=lambda name: (name in BASELINES, results[name]["burst_us"]))
    rows = {name: TOP + ROW * row + 10 * (name in BASELINES) for row, name in enumerate(order)}
    width, height = LEFT + PANEL * len(PANELS), max(rows.values()) + 62
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" role="img" '
        f'viewBox="0 0 {width} {height}" font-family="Helvetica, Arial, sans-serif" '
        'font-size="14">',
        "<title>CPU per token and import time of meshflow and its peers</title>",
        # An image cannot see the colour of the page around it, so it brings its own background.
        f'<rect x=".5" y=".5" width="{width - 1}" height="{height - 1}" rx="8" fill="#fff" '
        'stroke="#d1d9e0"/>',
    ]
    for name, y in rows.items():
        parts.append(text(LEFT - 12, y + 14, TITLES[name], bold=name in OURS, anchor="end"))
    for column, (key, (title, unit)) in enumerate(PANELS.items()):
        x = LEFT + PANEL * column
        largest = max(result[key] for result in results.values())
        parts += [text(x, 32, title, bold=True), text(x, 51, unit, fill=FAINT)]
        for name, y in rows.items():
            value = results[name][key]
            length = BAR * value / largest
            fill = OWN if name in OURS else BASELINE if name in BASELINES else PEER
            parts += [
                f'<rect x="{x}" y="{y}" width="{length:.1f}" height="18" fill="{fill}"/>',
                text(x + length + 6, y + 14, f"{value:,.0f}", bold=name in OURS),
            ]
    note = "Shorter is better. The pale bars are plain clients, with no agents."
    return "\n".join([*parts, text(LEFT, height - 18, note, fill=FAINT), "</svg>\n"])
