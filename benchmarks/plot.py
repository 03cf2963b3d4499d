"""Draws docs/performance.png from the float32 all-reduce tables in docs/performance.md."""

import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parent.parent / "docs"

# Each library has a colour. Lines for shared memory are solid, and those for TCP are broken.
STYLES = {
    "nexus-trio": "C0.-",
    "nexus-trio shm": "C0.-",
    "nexus-trio shared_zeros": "C9.-",
    "nexus-trio tcp": "C0.--",
    "nexus-trio encrypted tcp": "C0.:",
    "Gloo": "C1.--",
    "Open MPI": "C2.-",
    "Open MPI shm": "C2.-",
    "Open MPI tcp": "C2.--",
    "Intel MPI shm": "C3.-",
}


def cells(line: str) -> list[str]:
    return [cell.strip() for cell in line.strip("|").split("|")]


def main() -> None:
    text = (DOCS / "performance.md").read_text()
    tables = re.findall(r"^\| all_reduce, float32.*?(?=\n\n)", text, re.MULTILINE | re.DOTALL)
    figure = Figure((4.5 * len(tables), 4.2), layout="constrained")
    (panels,) = figure.subplots(1, len(tables), sharey=True, squeeze=False)
    for axes, table in zip(panels, tables, strict=True):
        (title, *sizes), _, *rows = map(cells, table.splitlines())
        for name, *times in (row for row in rows if "÷" not in row[0]):
            micros = [float(each.replace(",", "")) for each in times]
            axes.plot(sizes, micros, STYLES[name], label=name)
        axes.set(title=title, yscale="log")
        axes.legend(fontsize="x-small", loc="lower right")
    figure.savefig(DOCS / "performance.png", dpi=100)


if __name__ == "__main__":
    main()
