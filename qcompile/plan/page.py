"""A report as one HTML page, with no script and nothing to fetch."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from html import escape
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from qcompile.plan.report import Report, WeightRow

LONGEST_BLOCK = 600  # ops
STYLE = """
:root { color-scheme: light dark; --ours: #1f6feb; --float: #9aa0a688; --line: #8884 }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 76em; margin: 2em auto; padding: 0 1em }
h2 { margin-top: 1.8em; border-bottom: 1px solid var(--line) }
table { border-collapse: collapse; width: 100% }
td, th { padding: .2em 1em .2em 0; text-align: left; border-bottom: 1px solid var(--line); overflow-wrap: anywhere }
td.chart { width: 19% }
td.figure { white-space: nowrap }
.bar { height: .7em; min-width: 1px; background: var(--ours) }
.bar.float { background: var(--float) }
.columns { display: flex; align-items: end; height: 2.2em; column-gap: .4% }
.columns div { flex: 0 1 1em; min-height: 1px; background: var(--ours) }
.graphs { display: grid; grid-template-columns: repeat(auto-fit, minmax(22em, 1fr)); gap: 2em; align-items: start }
.op { font: 12px/1.35 monospace; padding: .15em .6em; border-left: 3px solid var(--float); overflow-wrap: anywhere }
.op.ours { border-color: var(--ours); background: #1f6feb1c; margin: 2px 0 }
.graphs details { border: 1px solid var(--line); border-radius: 6px; margin: .4em 0; padding: .3em .5em }
summary { cursor: pointer; font-weight: 600 }
"""


def kind_of(text: str) -> str:
    """With the numbers of repeated blocks taken out of the names in it."""
    return re.sub(r"(?<=[A-Za-z_]\.)\d+(?=\.[A-Za-z_])", "*", text)


def fold(lines: Sequence[str]) -> list[tuple[list[str], int]]:
    """The lines as runs, each with the number of times that it comes in a row."""
    kinds, start = list(map(kind_of, lines)), 0
    runs: list[tuple[list[str], int]] = []

    def repeats(length: int) -> int:
        block, count = kinds[start : start + length], 1
        while kinds[start + count * length : start + (count + 1) * length] == block:
            count += 1
        return count

    while start < len(lines):
        longest = min(LONGEST_BLOCK, (len(lines) - start) // 2)
        found = [(length, repeats(length)) for length in range(1, longest + 1) if kinds[start + length] == kinds[start]]
        length, count = max(found, key=lambda each: each[0] * (each[1] - 1), default=(1, 1))
        if count > 1 and any("*" in kind for kind in kinds[start : start + length]):
            runs.append((kinds[start : start + length], count))
            start += length * count
            continue
        if not runs or runs[-1][1] > 1:
            runs.append(([], 1))
        runs[-1][0].append(lines[start])
        start += 1
    return runs


def _tags(tag: str, texts: Iterable[str]) -> str:
    return "".join(f"<{tag}>{escape(text)}</{tag}>" for text in texts)


def _table(head: Sequence[str], rows: Iterable[str]) -> str:
    return f"<table><tr>{_tags('th', head)}</tr>\n" + "".join(f"<tr>{row}</tr>\n" for row in rows) + "</table>"


def _graph(title: str, lines: Sequence[str]) -> str:
    parts = [f"<h3>{title}: {len(lines):,} ops</h3>"]
    for run, count in fold(lines):
        ops = "".join(f'<div class="op{" ours" * op.startswith("qcompile.")}">{escape(op)}</div>' for op in run)
        parts.append(ops if count == 1 else f"<details open><summary>{count} times</summary>{ops}</details>")
    return f"<div>{''.join(parts)}</div>"


def _charts(weights: Sequence["WeightRow"]) -> str:
    kinds: defaultdict[str, list[WeightRow]] = defaultdict(list)
    for row in weights:
        kinds[kind_of(row.name)].append(row)
    most_bytes = max((sum(max(row.bytes, row.float_bytes) for row in rows) for rows in kinds.values()), default=0) or 1
    most_error = max((row.error or 0 for row in weights), default=0) or 1

    def cells(kind: str, rows: list["WeightRow"]) -> str:
        before, after = sum(row.float_bytes for row in rows), sum(row.bytes for row in rows)
        errors = [(row.name, row.error) for row in rows if row.error is not None]
        bars = f'<div class="bar float" style="width:{before / most_bytes:.1%}"></div>'
        bars += f'<div class="bar" style="width:{after / most_bytes:.1%}"></div>'
        columns = "".join(
            f'<div style="height:{error / most_error:.1%}" title="{escape(name)}: {error:.2%}"></div>'
            for name, error in errors
        )
        worst = f"up to {max(error for _, error in errors):.2%}" if errors else ""
        names = kind if len(rows) > 1 else rows[0].name, ", ".join(dict.fromkeys(row.format for row in rows))
        return (
            f'{_tags("td", names)}<td class="chart">{bars}</td><td class="figure">{after / (before or 1):.0%}</td>'
            f'<td class="chart"><div class="columns">{columns}</div></td><td class="figure">{worst}</td>'
        )

    head = ["weights", "format", "bytes, before and after", "", "error of each", ""]
    return _table(head, (cells(kind, rows) for kind, rows in kinds.items()))


def _declined(report: "Report") -> str:
    found = [(row.name, "stays float", row.reason) for row in report.weights if row.reason]
    found += [(each.where, f"{each.kind} not fused", each.declined) for each in report.fusions if each.declined]
    counts = Counter((kind_of(where), what, why) for where, what, why in found)
    first = {(kind_of(where), what, why): where for where, what, why in found}
    rows = [_tags("td", [key[0] if n > 1 else first[key], str(n), *key[1:]]) for key, n in counts.items()]
    return _table(["where", "count", "what", "why"], rows) if rows else "<p>Nothing.</p>"


def page(report: "Report") -> str:
    head, *rows = report.table()
    graphs = "".join(_graph("Before", before) + _graph("After", after) for before, after in report.graphs)
    return "\n".join(
        [
            '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n<title>qcompile report</title>',
            f'<meta name="viewport" content="width=device-width">\n<style>{STYLE}</style>',
            f"<h1>qcompile report</h1>{_tags('p', report.summary())}",
            f"<h2>Size and error</h2>{_charts(report.weights)}",
            f"<details><summary>Every weight</summary>{_table(head, (_tags('td', row) for row in rows))}</details>",
            f"<h2>Declined</h2>{_declined(report)}",
            f'<h2>The graph</h2><div class="graphs">{graphs}</div>\n',
        ]
    )
