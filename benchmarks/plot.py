"""Draws docs/performance.png from the float32 all-reduce tables in docs/performance.md."""

import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parent.parent / "docs"
STYLES = {"nexus-trio": "C0", "Gloo": "C1", "Open MPI": "C2"}


def cells(line: str) -> list[str]:
    return [cell.strip() for cell in line.strip("|").split("|")]


def main() -> None:
    text = (DOCS / "performance.md").read_text()
    tables = re.findall(r"^\| all_reduce, float32.*?(?=\n\n)", text, re.MULTILINE | re.DOTALL)
    figure = Figure((9, 3.6), layout="constrained")
    for axes, table in zip(figure.subplots(1, len(tables), sharey=True), tables, strict=True):
        (title, *sizes), _, *rows = map(cells, table.splitlines())
        for name, *times in (row for row in rows if "÷" not in row[0]):
            colour = STYLES[name.removesuffix(" shm").removesuffix(" tcp")]
            micros = [float(each.replace(",", "")) for each in times]
            axes.plot(sizes, micros, ".-" if "shm" in name else ".--", color=colour, label=name)
        axes.set(title=title, yscale="log")
    figure.axes[0].legend()
    figure.savefig(DOCS / "performance.png", dpi=100)


if __name__ == "__main__":
    main()
