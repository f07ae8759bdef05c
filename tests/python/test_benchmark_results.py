"""`results.py`: the published benchmark results, the pages generated from them, and the comparison of two runs."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PUBLISHED, PERFORMANCE, README = "crates/dspk-bench/published.json", "docs/performance.md", "README.md"
BLOCK_PATTERN = re.compile(r"(<!-- table \w+ -->\n).*?(<!-- end -->)", re.DOTALL)


def run_results(*arguments):
    """`-S` hides site-packages, so the script fails if it imports torch or any other third-party package."""
    command = [sys.executable, "-B", "-S", ROOT / "crates/dspk-bench/python/results.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def make_row(shape="1000 × 32", dspk_ms=1.0, **peer_ms):
    return {"labels": {"shape": shape}, "dspk_ms": dspk_ms, "peer_ms": peer_ms}


def make_table(*rows, name="schur", runtime="cuda", hardware="GPU A"):
    provenance = {"hardware": hardware, "software": None, "date": "2030-01-02", "command": "compare.py"}
    return {"name": name, "runtime": runtime, **provenance, "rows": rows}


def write_results(path, *tables):
    path.write_text(json.dumps({"version": 1, "tables": tables}))
    return path


def read_published(root):
    return {(table["name"], table["runtime"]): table for table in json.loads((root / PUBLISHED).read_text())["tables"]}


def read_files(root):
    return {name: (root / name).read_text() for name in (PUBLISHED, PERFORMANCE, README)}


@pytest.fixture
def repository(tmp_path):
    """A copy of the files that `publish` writes."""
    for name in (PUBLISHED, PERFORMANCE, README):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / name)
    return tmp_path


@pytest.fixture
def compare_tables(tmp_path):
    return lambda old, new: run_results(
        "compare", write_results(tmp_path / "old.json", *old), write_results(tmp_path / "new.json", *new)
    )


def test_performance_page_equals_rendered_results(repository):
    page = repository / PERFORMANCE
    page.write_text(BLOCK_PATTERN.sub(r"\1\2", page.read_text()))
    measured_lines = [line for line in page.read_text().splitlines() if re.search(r"\| [\d.]+ \|", line)]
    assert measured_lines == []
    assert run_results("publish", "--root", repository).returncode == 0
    assert read_files(repository) == read_files(ROOT)


def test_readme_headline_figures_equal_published_results(repository):
    (repository / README).write_text("<!-- table headlines -->\n<!-- end -->")
    assert run_results("publish", "--root", repository).returncode == 0
    table_lines = (repository / README).read_text().splitlines()[1:-1]
    readme = (ROOT / README).read_text()
    assert len(table_lines) > 2 and "\n".join(table_lines) in readme

    accuracies = {}
    for row in read_published(ROOT)["sorting_accuracy", "cuda"]["rows"]:
        accuracies.setdefault(row["labels"]["whitening"], []).append(100 * row["metrics"]["mean_accuracy"])
    gains = [new - old for old, new in zip(accuracies["Kilosort's W"], accuracies["spike-free hook"], strict=True)]
    assert f"by {min(gains):.1f} to {max(gains):.1f} points" in " ".join(readme.split())


def test_publishing_one_runtime_replaces_only_its_table(repository):
    expected = read_published(repository)
    rows = [make_row(row["labels"]["shape"], 4.0, LAPACK=12.0, faer=10.0) for row in expected["schur", "cpu"]["rows"]]
    path = write_results(repository / "run.json", make_table(*rows, runtime="cpu", hardware="CPU B"))
    assert run_results("publish", path, "--root", repository).returncode == 0
    expected["schur", "cpu"] = json.loads(path.read_text())["tables"][0]
    assert read_published(repository) == expected
    page = (repository / PERFORMANCE).read_text()
    assert page.count("| 4.00 (2.50) |\n") == len(rows) and page.count("cpu: CPU B; 2030-01-02") == 1


def test_publishing_an_incomplete_table_requires_a_flag(repository):
    path = write_results(repository / "run.json", make_table(make_row(LAPACK=2.0), runtime="cpu"))
    process = run_results("publish", path, "--root", repository)
    assert process.returncode == 2 and "schur/cpu: 1 × 384" in process.stderr
    assert read_files(repository) == read_files(ROOT)
    assert run_results("publish", path, "--root", repository, "--allow-missing-rows").returncode == 0
    assert len(read_published(repository)["schur", "cpu"]["rows"]) == 1


@pytest.mark.parametrize(
    ("new_row", "expected_status", "expected_changes"),
    [
        (make_row(dspk_ms=1.1, a=4.0, b=8.0), 0, "ms 1.00 → 1.10 (+10%) | ratio 4.00 → 3.64 (-9%)"),
        (make_row(dspk_ms=1.12, a=4.0, b=8.0), 1, "ms 1.00 → 1.12 (+12%) | ratio 4.00 → 3.57 (-11%)"),
        (make_row(dspk_ms=2.0, a=8.0, b=16.0), 0, "ms 1.00 → 2.00 (+100%) | ratio 4.00 → 4.00 (+0%)"),
        (make_row(dspk_ms=1.0, a=4.0, b=2.0), 1, "ms 1.00 → 1.00 (+0%) | ratio 4.00 → 2.00 (-50%)"),
        (make_row(dspk_ms=2.0, b=8.0), 1, "ms 1.00 → 2.00 (+100%) | ratio 8.00 → 4.00 (-50%)"),
    ],
    ids=["within a tenth", "beyond a tenth", "slower host", "faster peer", "fastest peer absent"],
)
def test_ratio_decrease_above_a_tenth_is_a_regression(compare_tables, new_row, expected_status, expected_changes):
    process = compare_tables([make_table(make_row(a=4.0, b=8.0))], [make_table(new_row)])
    line, summary = process.stdout.splitlines()
    assert line.endswith(f"schur/cuda: 1000 × 32 | {expected_changes}")
    assert process.returncode == line.startswith("REGRESSION") == expected_status
    assert summary == f"REGRESSION: {expected_status}"


def test_stated_ratio_is_compared_with_computed_ratio(compare_tables):
    old_row = {"labels": {"shape": "1000 × 32"}, "metrics": {"ratio": 5.0}}
    process = compare_tables([make_table(old_row)], [make_table(make_row(a=4.0))])
    assert process.returncode == 1 and "ratio 5.00 → 4.00 (-20%)" in process.stdout


def test_rows_match_by_label_and_differences_in_coverage_and_hardware_are_flagged(compare_tables):
    first, second = make_row("first", a=9.0), make_row("second", a=2.0)
    old = [make_table(first, second, make_row("removed")), make_table(runtime="cpu")]
    new = [make_table(second, make_row("added"), first, hardware="GPU B"), make_table(name="eigen")]
    process = compare_tables(old, new)
    assert process.returncode == 0
    assert [line for line in process.stdout.splitlines()[:-1] if not line.startswith(" ")] == [
        "OTHER HARDWARE schur/cuda: GPU A → GPU B",
        "MISSING ROW    schur/cuda: removed",
        "NEW ROW        schur/cuda: added",
        "MISSING TABLE  schur/cpu",
        "NEW TABLE      eigen/cuda",
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"version": 2}', "format version is 2, expected 1"),
        ('{"version": 1, "tables": [', "not a benchmark result file"),
        ('{"version": 1, "tables": [{"name": "schur", "rows": []}]}', "runtime"),
        ('{"version": 1, "tables": []}', "no table in common"),
    ],
)
def test_unusable_result_file_is_rejected(tmp_path, text, cause):
    (tmp_path / "run.json").write_text(text)
    process = run_results("compare", ROOT / PUBLISHED, tmp_path / "run.json")
    assert process.returncode == 2 and cause in process.stderr and "run.json" in process.stderr
