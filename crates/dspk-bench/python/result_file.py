"""The JSON format of benchmark results."""

import json
from dataclasses import dataclass, field
from pathlib import Path

FORMAT_VERSION = 1
RUNTIMES = ("cuda", "wgpu", "cpu")

Labels = dict[str, str | int]


@dataclass
class Row:
    """One operation on one input. `peer_ms` is from the same run as `dspk_ms`. A metric's name ends in its unit."""

    labels: Labels
    dspk_ms: float | None = None
    peer_ms: dict[str, float] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)

    def compute_ratio(self, *peer_names: str) -> float | None:
        """The fastest time of `peer_names` (default: all) over `dspk_ms`. A row without times may state its ratio."""
        times = [ms for name, ms in self.peer_ms.items() if name in peer_names or not peer_names]
        return min(times) / self.dspk_ms if times and self.dspk_ms else self.metrics.get("ratio")


@dataclass
class Table:
    """The rows of one benchmark on one runtime, from one run. `software` and `date` are None if not recorded."""

    name: str
    runtime: str
    hardware: str
    software: str | None
    date: str | None
    command: str
    rows: list[Row] = field(default_factory=list)

    def find_row(self, labels: Labels) -> Row | None:
        return next((row for row in self.rows if row.labels == labels), None)


# By name and runtime.
Tables = dict[tuple[str, str], Table]


def read_tables(path: Path) -> Tables:
    try:
        document = json.loads(path.read_text(encoding="utf-8"))
        if document["version"] != FORMAT_VERSION:
            raise ValueError(f"its format version is {document['version']}, expected {FORMAT_VERSION}")
        tables = [Table(**table | {"rows": [Row(**row) for row in table["rows"]]}) for table in document["tables"]]
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is not a benchmark result file: {type(error).__name__}: {error}") from error
    return {(table.name, table.runtime): table for table in tables}


def write_tables(path: Path, tables: Tables) -> None:
    """Replaces `path` atomically. Each row takes one line, which keeps diffs readable."""

    def encode_fields(item: Row | Table) -> str:
        fields = {name: value for name, value in vars(item).items() if name != "rows" and value != {}}
        return json.dumps(fields, ensure_ascii=False)

    def encode_table(table: Table) -> str:
        rows = ",\n".join(f"  {encode_fields(row)}" for row in table.rows)
        return f'{encode_fields(table).removesuffix("}")}, "rows": [\n{rows}\n]}}'

    body = ",\n".join(map(encode_table, tables.values()))
    temporary_path = path.with_name(f"{path.name}.partial")
    temporary_path.write_text(f'{{"version": {FORMAT_VERSION}, "tables": [\n{body}\n]}}\n', encoding="utf-8")
    temporary_path.replace(path)


def format_number(value: float) -> str:
    """Three significant figures, or all integer digits."""
    return f"{value:.0f}" if value >= 100 else f"{value:#.3g}".rstrip(".")


def format_labels(table: Table, row: Row) -> str:
    return f"{table.name}/{table.runtime}: {', '.join(map(str, row.labels.values()))}"
