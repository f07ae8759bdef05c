"""Compares benchmark result files, and publishes them in the manual. Needs only Python's standard library."""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path

from pages import format_optional, render_page
from result_file import Row, Tables, format_labels, read_tables, write_tables

PUBLISHED_PATH = "crates/dspk-bench/published.json"
PAGE_PATHS = ["docs/performance.md", "README.md"]

# A ratio that falls by more than this fraction is a regression.
MAX_RATIO_DECREASE = 0.1


def format_change(name: str, old: float | None, new: float | None) -> str:
    if old is None and new is None:
        return ""
    percentage = f" ({new / old - 1:+.0%})" if old and new else ""
    return f" | {name} {format_optional(old) or 'none'} → {format_optional(new) or 'none'}{percentage}"


def compare_rows(old: Row, new: Row) -> tuple[str, str]:
    """Returns a flag and the changes. Ratios use the peers of both rows, so an absent peer hides no regression."""
    common_peers = old.peer_ms.keys() & new.peer_ms.keys()
    old_ratio, new_ratio = old.compute_ratio(*common_peers), new.compute_ratio(*common_peers)
    has_regressed = old_ratio and new_ratio and new_ratio < (1 - MAX_RATIO_DECREASE) * old_ratio
    changes = format_change("ms", old.dspk_ms, new.dspk_ms) + format_change("ratio", old_ratio, new_ratio)
    if not changes:
        changes = "".join(format_change(name, value, new.metrics.get(name)) for name, value in old.metrics.items())
    return "REGRESSION" if has_regressed else "", changes


def compare_tables(old_tables: Tables, new_tables: Tables) -> Iterator[tuple[str, str]]:
    """Yields a flag, which is empty if there is nothing to note, and a description for each row or table."""
    for key in old_tables | new_tables:
        if key not in old_tables or key not in new_tables:
            yield "NEW TABLE" if key in new_tables else "MISSING TABLE", "/".join(key)
            continue
        old, new = old_tables[key], new_tables[key]
        if old.hardware != new.hardware:
            yield "OTHER HARDWARE", f"{'/'.join(key)}: {old.hardware} → {new.hardware}"
        for old_row in old.rows:
            new_row = new.find_row(old_row.labels)
            flag, changes = compare_rows(old_row, new_row) if new_row else ("MISSING ROW", "")
            yield flag, format_labels(old, old_row) + changes
        yield from (("NEW ROW", format_labels(new, row)) for row in new.rows if not old.find_row(row.labels))


def print_comparison(old_path: Path, new_path: Path) -> int:
    """Returns the exit status."""
    old_tables, new_tables = read_tables(old_path), read_tables(new_path)
    if not old_tables.keys() & new_tables.keys():
        raise ValueError(f"{old_path} and {new_path} have no table in common")
    lines = list(compare_tables(old_tables, new_tables))
    for flag, text in lines:
        print(f"{flag:<15}{text}")
    flags = [flag for flag, _ in lines]
    counts = [f"{flag}: {flags.count(flag)}" for flag in dict.fromkeys(["REGRESSION", *flags]) if flag]
    print(", ".join(counts))
    return int("REGRESSION" in flags)


def publish_results(root: Path, paths: list[Path], allows_missing_rows: bool) -> None:
    """Replaces published tables by those in `paths`, and regenerates the pages. Writes nothing on an error."""
    published = tables = read_tables(root / PUBLISHED_PATH)
    for path in paths:
        tables = tables | read_tables(path)
    missing_rows = [text for flag, text in compare_tables(published, tables) if flag == "MISSING ROW"]
    if missing_rows and not allows_missing_rows:
        raise ValueError("\n".join(["these published rows would be lost; pass --allow-missing-rows:", *missing_rows]))
    pages = {root / path: render_page((root / path).read_text(encoding="utf-8"), tables) for path in PAGE_PATHS}
    write_tables(root / PUBLISHED_PATH, tables)
    for path, page in pages.items():
        path.write_text(page, encoding="utf-8")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    compare = commands.add_parser("compare", help="print each change from OLD to NEW; exit with 1 on a regression")
    compare.add_argument("old", type=Path)
    compare.add_argument("new", type=Path)
    publish = commands.add_parser("publish", help=f"merge any result files into {PUBLISHED_PATH}; regenerate the pages")
    publish.add_argument("paths", type=Path, nargs="*")
    publish.add_argument("--allow-missing-rows", action="store_true", help="accept a table that lacks published rows")
    publish.add_argument("--root", type=Path, default=Path(__file__).parents[3], help="the repository to update")
    arguments = parser.parse_args()
    try:
        if arguments.command == "compare":
            return print_comparison(arguments.old, arguments.new)
        publish_results(arguments.root, arguments.paths, arguments.allow_missing_rows)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    return 0


if __name__ == "__main__":
    sys.exit(main())
