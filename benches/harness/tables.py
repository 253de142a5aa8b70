"""Results as Markdown."""

from collections.abc import Mapping
from dataclasses import dataclass

from .timing import peak_rate

Row = dict[str, str]


@dataclass(frozen=True)
class Table:
    title: str
    method: str
    rows: list[Row]

    def __str__(self) -> str:
        columns = list(dict.fromkeys(column for row in self.rows for column in row))
        cells = ([row.get(column, "") for column in columns] for row in self.rows)
        lines = (f"| {' | '.join(line)} |" for line in [columns, ["---"] * len(columns), *cells])
        return "\n".join([f"## {self.title}", "", self.method, "", *lines])


def figure(value: float) -> str:
    """Three significant digits, or a whole number."""
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:#.3g}"


def comparison(work: str, seconds: Mapping[str, float]) -> Row:
    """The seconds of "pixelrs", then each rival's with its ratio to those."""
    ours = seconds["pixelrs"]
    rivals = {name: f"{figure(took)} ({figure(took / ours)}x)" for name, took in seconds.items() if name != "pixelrs"}
    return {"Work": work, "pixelrs": figure(ours), **rivals}


def floor_share(multiply_adds: int, precision: str, seconds: float) -> Row:
    return {"Share of floor": f"{multiply_adds / peak_rate(precision) / seconds:.0%}"}


def megabytes(count: int) -> str:
    return f"{count / 1e6:.1f}"


def images(count: int) -> str:
    return "1 image" if count == 1 else f"{count:,} images"
