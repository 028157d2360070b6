#!/usr/bin/env python3
"""Draw the README's chart from the table of decode speeds in docs/benchmarks.md.

chart.py > docs/decode.svg
"""

from pathlib import Path

WIDTH, LEFT, RIGHT, TOP, BAR, GROUP = 760, 190, 60, 64, 16, 66
# Each is a column of the table, its name, and a colour that shows on white and on black.
SERIES = [(1, "Dwell", "#e8590c"), (3, "llama.cpp", "#4c78c8"), (4, "the memory's limit", "#adb5bd")]


def rows() -> list[list[str]]:
    page = (Path(__file__).resolve().parent.parent / "docs/benchmarks.md").read_text()
    table = page[page.index("| decode of 128 tokens") :].split("\n\n")[0].splitlines()[2:]
    cells = [[cell.strip() for cell in line.strip("|").split("|")] for line in table]
    return [row for row in cells if not row[0].startswith("the same")]


def text(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{words}</text>'


def bar(x: float, y: float, width: float, colour: str) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.0f}" height="{BAR - 2}" fill="{colour}"/>'


def main() -> None:
    models = rows()
    most = max(int(row[column].replace(",", "")) for row in models for column, _, _ in SERIES)
    parts = [text(LEFT, 18, "Tokens a second in decode, on an H100, with random weights and no speculation")]
    for index, (_, name, colour) in enumerate(SERIES):
        parts += [bar(LEFT + 110 * index, 32, BAR, colour), text(LEFT + 110 * index + 22, 44, name)]
    for group, row in enumerate(models):
        top = TOP + group * GROUP
        parts.append(text(LEFT - 10, top + BAR + 12, row[0], "end"))
        for index, (column, _, colour) in enumerate(SERIES):
            width, y = (WIDTH - LEFT - RIGHT) * int(row[column].replace(",", "")) / most, top + index * BAR
            parts += [bar(LEFT, y, width, colour), text(LEFT + width + 6, y + 12, row[column])]
    size = f'width="{WIDTH}" height="{TOP + GROUP * len(models)}"'
    print(f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13" fill="#767676">')
    print(*parts, "</svg>", sep="\n")


if __name__ == "__main__":
    main()
