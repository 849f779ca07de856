"""One self-contained HTML page that shows a program before and after compiling. It has no script."""

from collections.abc import Mapping, Sequence

from rewriter.formats.plan.dataflow import graph
from rewriter.formats.plan.drawing import draw, escape
from rewriter.language.program import Program

MAX_STEPS = 400

_STYLE = """
:root { color-scheme: light; font: 15px/1.45 system-ui, sans-serif; color: #1c2330; background: #fff }
body { max-width: 1500px; margin: 0 auto; padding: 8px 24px 40px }
h1 { margin-bottom: 4px } h1, code { overflow-wrap: anywhere } h2 { font-size: 18px; margin: 24px 0 8px }
code, pre, svg text { font-family: ui-monospace, Menlo, Consolas, monospace }
code, pre { font-size: 12px } pre { margin: 0 }
.pair { display: flex; flex-wrap: wrap; gap: 0 24px } .pair > * { flex: auto; min-width: 0 }
.pair.texts > * { flex-basis: 460px }
.panel { overflow: auto; padding: 12px; border: 1px solid #d5dae3; border-radius: 6px }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: 3px 0 3px 32px; text-align: right; border-bottom: 1px solid #e4e8ee }
th:first-child, td:first-child { padding-left: 0; text-align: left }
.rules { columns: 230px; column-gap: 40px; padding: 0; font-size: 13px; font-variant-numeric: tabular-nums }
.rules li { display: flex; justify-content: space-between; gap: 8px; border-bottom: 1px solid #e4e8ee }
svg { display: block; margin: auto; max-width: 100% }
svg text { font-size: 11px; text-anchor: middle; fill: #39445a } svg text:first-of-type { font-weight: 700; fill: #111 }
rect { fill: var(--fill); stroke: var(--line) }
.edge { fill: none; stroke: #667085; stroke-width: 1.3 } .arrow { fill: #667085 }
.server { --fill: #dbe9fb; --line: #2f6db5 } .clients { --fill: #fde9cc; --line: #b86e00 }
.network { --fill: #e0f3e4; --line: #2c7d43 } .network rect { stroke-dasharray: 5 3 }
.unplaced { --fill: #eef0f3; --line: #788190 }
.key span { padding: 2px 10px; margin-right: 8px; background: var(--fill); border: 1px solid var(--line) }
.key { margin: 24px 0 0; line-height: 2 } .key span { white-space: nowrap } .key .network { border-style: dashed }
"""
_KEY = {"server": "server", "clients": "clients", "network": "communication", "unplaced": "unplaced"}

Rows = Sequence[Sequence[str]]


def page(
    source: Program,
    result: Program,
    parameter_name: str,
    costs: Rows,
    notes: Mapping[str, str],
    rules: Rows,
    summary: str,
) -> str:
    """`costs` is a table with its heading first, `notes` are texts by heading, and `rules` has names and counts."""

    def panel(heading: str, content: str) -> str:
        return f'<section><h2>{heading}</h2><div class="panel">{content}</div></section>'

    def dataflow(heading: str, program: Program) -> str:
        steps = graph(program, parameter_name, MAX_STEPS)
        return panel(heading, draw(steps, heading) if steps else f"Too large to draw: the limit is {MAX_STEPS} steps.")

    counts = "".join(f"\n<li><span>{escape(name)}</span> {escape(count)}</li>" for name, count in rules)
    texts = "\n".join(f"<h2>{head.capitalize()}</h2>\n<pre>{escape(text)}</pre>" for head, text in notes.items())
    key = " ".join(f'<span class="{place}">{label}</span>' for place, label in _KEY.items())
    return f"""<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{escape(source.name)}: before and after compiling</title>
<style>{_STYLE}</style>
<h1>{escape(source.name)}</h1>
<code>{escape(str(source.type_signature))}</code>
<h2>Costs</h2>
{_table(costs)}
{texts}
<p class="key">{key} Round boxes are arguments and results. Point at a box for its full type.</p>
<div class="pair">{dataflow("Before", source)}{dataflow("After", result)}</div>
<h2>Rules that fired</h2>
<p>{escape(summary)}</p>
<ul class="rules">{counts}</ul>
<div class="pair texts">
{panel("Source", f"<pre>{escape(str(source))}</pre>")}
{panel("Canonical form", f"<pre>{escape(str(result))}</pre>")}
</div>
</html>
"""


def _table(rows: Rows) -> str:
    tags = ["th", *["td"] * (len(rows) - 1)]
    lines = ("".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row) for tag, row in zip(tags, rows))
    return "<table>" + "".join(f"\n<tr>{line}</tr>" for line in lines) + "\n</table>"
