"""Records the rows of a run, with its hardware, software, date and command."""

import re
from datetime import date
from pathlib import Path

import torch
from result_file import Labels, Row, Table, format_labels, format_number, read_tables, write_tables
from timing import CORE_COUNT

DEFAULT_OUTPUT_PATH = Path(__file__).parents[3] / "target/benchmark.json"


def describe_hardware() -> str:
    gpus = [torch.cuda.get_device_name()] if torch.cuda.is_available() else []
    cpus = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[:1]
    return ", ".join([*gpus, *cpus, f"{CORE_COUNT} cores"])


class Recorder:
    """Saves `path` after each row, so that a failure loses none. Tables of earlier runs stay unless measured again."""

    def __init__(self, path: Path, command: str) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self.command = command
        self._path, self._hardware = path, describe_hardware()
        self._earlier_tables = read_tables(path) if path.exists() else {}
        self._tables: dict[tuple[str, str], Table] = {}

    def add_row(
        self,
        name: str,
        runtime: str,
        labels: Labels,
        dspk_ms: float | None = None,
        peer_ms: dict[str, float] | None = None,
        /,
        **metrics: float,
    ) -> None:
        new_table = Table(name, runtime, self._hardware, f"torch {torch.__version__}", str(date.today()), self.command)
        table, row = self._tables.setdefault((name, runtime), new_table), Row(labels, dspk_ms, peer_ms or {}, metrics)
        table.rows.append(row)
        write_tables(self._path, self._earlier_tables | self._tables)
        values = {"dspk": dspk_ms, **row.peer_ms, "ratio": row.compute_ratio(), **metrics}
        cells = [f"{key} {format_number(value)}" for key, value in values.items() if value is not None]
        print(format_labels(table, row), *cells, sep=" | ", flush=True)
