"""Draws the README's chart.

rxhash bench SOURCE --json | python benches/chart.py > docs/reference/speed.svg
"""

import json
import sys
from html import escape

result = json.load(sys.stdin)
section, machine = result["sections"][0], result["machine"]
rows = sorted(section["rows"], key=lambda row: -row["gb_per_s"])
height = 44 + 26 * len(rows)
print(
    f'<svg xmlns="http://www.w3.org/2000/svg" width="640" height="{height}" font-family="sans-serif" font-size="13">'
)
print(f'<rect width="640" height="{height}" fill="#fff"/>')
heading = f"GB/s in memory, {machine['threads']} threads, {machine['cpu']}"
print(f'<text x="12" y="22" font-weight="bold">{escape(heading)}</text>')
for number, row in enumerate(rows):
    y, width = 36 + 26 * number, round(420 * row["gb_per_s"] / rows[0]["gb_per_s"])
    colour = "#1f6feb" if row["name"].startswith("rxhash") else "#9aa4af"
    print(f'<text x="150" y="{y + 14}" text-anchor="end">{escape(row["name"])}</text>')
    print(f'<rect x="158" y="{y}" width="{width}" height="19" fill="{colour}"/>')
    print(f'<text x="{164 + width}" y="{y + 14}">{row["gb_per_s"]:.1f}</text>')
print("</svg>")
