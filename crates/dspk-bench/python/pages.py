"""Renders results as the Markdown tables of docs/performance.md and README.md."""

import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

from result_file import RUNTIMES, Labels, Row, Table, Tables, format_number

# A cell's text, from one row per selector of its column.
Formatter = Callable[..., str]


class Column:
    """Each selector is a set of labels, with the runtime as one. A cell is empty if a selector matches no row."""

    def __init__(self, title: str, formatter: Formatter, *selectors: Labels) -> None:
        self.title, self.formatter, self.selectors = title, formatter, selectors or ({},)


class Layout(NamedTuple):
    """A Markdown table with one line per combination of the labels in `label_titles`, from the tables called `name`."""

    name: str
    label_titles: dict[str, str]
    columns: list[Column]


def format_optional(value: float | None) -> str:
    return "" if value is None else format_number(value)


def format_time(row: Row) -> str:
    return format_optional(row.dspk_ms)


def format_seconds(row: Row) -> str:
    return format_optional(row.dspk_ms and row.dspk_ms / 1e3)


def format_ratio(row: Row, *peer_names: str) -> str:
    return format_optional(row.compute_ratio(*peer_names))


def format_quotient(row: Row, other_row: Row) -> str:
    return format_optional(row.dspk_ms and other_row.dspk_ms and row.dspk_ms / other_row.dspk_ms)


def format_fastest_peer(row: Row) -> str:
    return format_optional(min(row.peer_ms.values(), default=None))


def format_peer_comparison(row: Row) -> str:
    return f"{format_fastest_peer(row)} / {format_time(row)} = {format_ratio(row)}"


def format_bandwidth(row: Row) -> str:
    template = "{bandwidth_percent:.0f}%" if row.dspk_ms else "{bandwidth_gb_per_s:.0f} GB/s"
    return template.format_map(row.metrics)


def format_cold_times(python_row: Row, rust_row: Row) -> str:
    times = [python_row.metrics["first_call_ms"], rust_row.metrics.get("command_ms")]
    return " / ".join(f"{ms / 1e3:.1f}" for ms in times if ms is not None)


def from_template(template: str) -> Formatter:
    """`template` can name the row's metrics, `time` and `ratio`, and `peer[NAME]`."""

    def format_row(row: Row) -> str:
        peers = {name: format_number(ms) for name, ms in row.peer_ms.items()}
        return template.format_map({"time": format_time(row), "ratio": format_ratio(row), "peer": peers} | row.metrics)

    return format_row


def join_cells(formatter: Formatter, separator: str) -> Formatter:
    return lambda *rows: separator.join(map(formatter, rows))


def make_peer_columns(selector: Labels, *names: str, template: str = "{}") -> list[Column]:
    def make_column(name: str) -> Column:
        return Column(template.format(name), lambda row: format_optional(row.peer_ms.get(name)), selector)

    return [make_column(name) for name in names]


def make_dspk_columns(title: str, selector: Labels) -> list[Column]:
    return [Column(title, format_time, selector), Column("Ratio", format_ratio, selector)]


def make_eigen_columns(selector: Labels, dtype: str, title: str, *peer_names: str) -> list[Column]:
    selector, suffix = selector | {"dtype": dtype}, dtype.replace("float", " f")
    peer_columns = make_peer_columns(selector, *peer_names, template="{}" + suffix)
    return peer_columns + make_dspk_columns(title + suffix, selector)


def make_step_columns(steps: Iterable[str], formatter: Formatter, *selectors: Labels) -> list[Column]:
    return [Column(step, formatter, *(selector | {"step": step} for selector in selectors)) for step in steps]


def make_scaling_layout(selector: Labels) -> Layout:
    sizes = [selector | {"row_count": row_count} for row_count in (100_000, 1_000_000)]
    format_levels = join_cells(from_template("{level_count}"), " → ")
    levels = Column("Levels", format_levels, *(size | {"step": "analysis"} for size in sizes))
    steps = make_step_columns(STEPS, join_cells(format_time, " → "), *sizes)
    return Layout("sparse_scaling", {"matrix": "Matrix"}, [levels, *steps])


def make_awkward_columns(runtime: str) -> list[Column]:
    rust, python = (RUNTIME[runtime] | {"language": language} for language in ("Rust", "Python"))
    return [
        Column(f"{runtime}: Rust / Python", join_cells(format_time, " / "), rust, python),
        Column(f"{runtime}: first / command, s", format_cold_times, python, rust),
    ]


def make_python_layout(name: str, peer_name: str, peer_title: str) -> Layout:
    columns = [
        Column("Python", format_time, CUDA),
        Column("Rust", lambda row: format_number(row.metrics["rust_ms"]), CUDA),
        Column("Rust / Python", lambda row: format_number(row.metrics["rust_ms"] / row.dspk_ms), CUDA),
        Column("Python − Rust, µs", from_template("{overhead_us:.0f}"), CUDA),
        Column(peer_title, format_fastest_peer, CUDA),
        Column(f"{peer_name} / Python", format_ratio, CUDA),
    ]
    return Layout(name, {"call": "Call"}, columns)


CUDA: Labels = {"runtime": "cuda"}
WGPU: Labels = {"runtime": "wgpu"}
CPU: Labels = {"runtime": "cpu"}
F32: Labels = {"dtype": "float32"}
F64: Labels = {"dtype": "float64"}
RUNTIME = {"CUDA": CUDA, "wgpu": WGPU, "CPU": CPU}
CG = CUDA | F64 | {"step": "solve"}
SHAPE, MATRIX, OPERATION = {"shape": "Batch × n"}, {"matrix": "Matrix"}, {"operation": "Operation"}
STEPS = ["analysis", "factor", "forward", "backward", "multiply"]
CUSOLVER_F32 = make_eigen_columns(CUDA, "float32", "CUDA", "cuSOLVER")
CUSOLVER_F64 = make_eigen_columns(CUDA, "float64", "CUDA", "cuSOLVER")

# By the name in the page's marker.
LAYOUTS = {
    "eigen_gpu": Layout("eigen", SHAPE, [*CUSOLVER_F32, Column("wgpu f32", format_time, WGPU | F32), *CUSOLVER_F64]),
    "eigen_large": Layout("eigen_large", SHAPE, CUSOLVER_F32 + CUSOLVER_F64),
    "eigen_hard": Layout(
        "eigen_hard",
        SHAPE,
        [
            Column(
                kind.capitalize(),
                join_cells(lambda row: f"{row.compute_ratio():.2f}", " / "),
                *(dtype | {"kind": kind} for dtype in (F32, F64)),
            )
            for kind in ("indefinite", "singular", "ill-conditioned", "neighbourhoods")
        ],
    ),
    "eigen_sweep": Layout(
        "eigen_sweep",
        {"batch_size": "Batch"},
        [
            Column("Lowest ratio", from_template("{ratio:.2f} at n = {ratio_n}")),
            Column("Largest step from n to n + 1", from_template("{step_factor:.2f}× at n = {step_n}")),
        ],
    ),
    "eigen_cpu": Layout(
        "eigen",
        SHAPE,
        make_eigen_columns(CPU, "float32", "dspk", "LAPACK", "faer")
        + make_eigen_columns(CPU, "float64", "dspk", "LAPACK", "faer"),
    ),
    "whitening_gpu": Layout(
        "whitening",
        OPERATION | {"channel_count": "Channels"},
        [
            Column("Peer", format_fastest_peer, CUDA),
            *make_dspk_columns("CUDA", CUDA),
            Column("wgpu", format_time, WGPU),
        ],
    ),
    "whitening_cpu": Layout(
        "whitening",
        {"channel_count": "Channels"},
        make_peer_columns(CPU, "SciPy", "torch") + make_dspk_columns("dspk", CPU),
    ),
    "whitening_causal": Layout(
        "whitening_steps",
        {"runtime": "Runtime"},
        [Column("Time", lambda row: f"{row.dspk_ms:.2f}", {"step": "causal"})],
    ),
    "whitening_files": Layout(
        "whitening_files",
        {"duration": "Duration"},
        [Column("torch", lambda row: f"{format_number(row.peer_ms['torch'] / 1e3)} s" if row.peer_ms else "", CUDA)]
        + [
            Column(title, lambda row: f"{format_seconds(row)} s, {row.metrics['peak_mib']:.0f} MiB", selector)
            for title, selector in RUNTIME.items()
        ],
    ),
    "whitening_scaling": Layout(
        "whitening_scaling",
        {"runtime": "Runtime"},
        [Column(f"{count} channels", format_seconds, {"channel_count": count}) for count in (410, 4096)]
        + [Column("Growth", format_quotient, {"channel_count": 4096}, {"channel_count": 410})],
    ),
    "whitening_robustness": Layout(
        "whitening_robustness",
        {"runtime": "Runtime", "channel_count": "Channels"},
        [
            Column(case.capitalize(), format_time, {"case": case})
            for case in ("unchecked", "clean", "blanked", "line noise", "plain fit", "default fit")
        ],
    ),
    "sorting_accuracy": Layout(
        "sorting_accuracy",
        {"recording": "Recording: median amplitude and rate, correlated noise"},
        [
            Column(title, from_template("{mean_accuracy:.3f}, {good_unit_count}"), CUDA | {"whitening": arm})
            for arm, title in [
                ("Kilosort's W", "Kilosort's W"),
                ("spike-free hook", '`whitening(covariance="spike-free")`'),
                ("default Whitener", "`whitening(whitener)`, a default fit"),
            ]
        ],
    ),
    "stages": Layout(
        "stages",
        OPERATION,
        [
            column
            for title, selector in [("CUDA", CUDA), ("CPU", CPU)]
            for column in [
                Column("Fastest peer", lambda row: min(row.peer_ms, key=row.peer_ms.get, default=""), selector),
                Column("Peer", format_fastest_peer, selector),
                *make_dspk_columns(title, selector),
                Column("Bandwidth", format_bandwidth, selector),
                *([Column("wgpu", format_time, WGPU)] if selector == CUDA else []),
            ]
        ],
    ),
    "events": Layout(
        "events",
        OPERATION,
        [
            *make_peer_columns(CUDA, "torch", "CuPy"),
            *make_dspk_columns("CUDA", CUDA),
            Column("Bandwidth", format_bandwidth, CUDA),
            Column("wgpu", format_time, WGPU),
            *make_peer_columns(CPU, "NumPy", "SpikeInterface"),
            *make_dspk_columns("CPU", CPU),
            Column("Bandwidth", format_bandwidth, CPU),
        ],
    ),
    "schur": Layout(
        "schur",
        SHAPE,
        make_peer_columns(CUDA, "LAPACK", "faer")
        + [Column(title, from_template("{time} ({ratio})"), selector) for title, selector in RUNTIME.items()],
    ),
    "schur_variants": Layout(
        "schur_variants",
        SHAPE,
        [
            Column("Eigenvalues only", format_time, CUDA | {"variant": "values"}),
            Column("faer, eigenvalues only", format_fastest_peer, CUDA | {"variant": "values"}),
            Column("With eigenvectors", format_time, CUDA | {"variant": "vectors"}),
            Column("Sorted", format_time, CUDA | {"variant": "sorted"}),
            Column("Schur form, float64", format_time, CUDA | {"variant": "float64"}),
        ],
    ),
    "sparse_cuda": Layout(
        "sparse",
        MATRIX,
        make_step_columns(STEPS, format_peer_comparison, CUDA | F64)
        + make_step_columns(["check", "upload"], format_time, CUDA | F64),
    ),
    "sparse_cg": Layout(
        "sparse",
        MATRIX,
        [
            *make_peer_columns(CG, "CuPy CG"),
            Column("cuSPARSE PCG (iterations)", from_template("{peer[cuSPARSE PCG]} ({pcg_iteration_count})"), CG),
            Column("Tuned plain CG (iterations)", from_template("{peer[cuSPARSE CG]} ({cg_iteration_count})"), CG),
            Column("CUDA (iterations)", from_template("{time} ({iteration_count})"), CG),
            Column("Ratio to the first two", lambda row: format_ratio(row, "CuPy CG", "cuSPARSE PCG"), CG),
            Column("Ratio to all", format_ratio, CG),
            Column("Set-up", format_time, CG | {"step": "set-up"}),
        ],
    ),
    "sparse_float32": Layout(
        "sparse",
        MATRIX,
        make_step_columns(
            [*STEPS[:4], "solve"],
            lambda cuda, wgpu: f"{format_time(cuda)} / {format_time(wgpu)} = {format_quotient(cuda, wgpu)}",
            CUDA | F32,
            WGPU | F32,
        ),
    ),
    "sparse_cpu": Layout(
        "sparse",
        MATRIX,
        make_step_columns(STEPS[1:4], format_peer_comparison, CPU) + make_step_columns(STEPS[:1], format_time, CPU),
    ),
    "sparse_scaling_cuda": make_scaling_layout(CUDA),
    "sparse_scaling_cpu": make_scaling_layout(CPU),
    "awkward_shapes": Layout(
        "awkward_shapes",
        {"case": "Operation"},
        make_peer_columns(CUDA | {"language": "Python"}, "SciPy")
        + [column for runtime in RUNTIME for column in make_awkward_columns(runtime)],
    ),
    "python_tensors": make_python_layout("python_tensors", "torch", "`torch.linalg.eigh`"),
    "python_arrays": make_python_layout("python_arrays", "NumPy", "`numpy.linalg.eigh`"),
    "python_get_traces": Layout(
        "python_get_traces",
        {"steps": "Steps"},
        make_peer_columns(CUDA, "SpikeInterface") + make_dspk_columns("dspk", CUDA),
    ),
}

# The README's rows: the title, the name of the CUDA table, the row's label values, and the peer.
HEADLINES = [
    ("Filter, reference and whiten 2 s of 384 channels, on the device", "whitening", ["Whiten", 384], "torch"),
    ("Local whitening matrix, 384 channels with 32 neighbours", "whitening", ["Local fit", 384], "torch"),
    ("Global whitening matrix, 384 channels", "whitening", ["Global fit", 384], "torch"),
    ("Eigendecomposition of 10,000 matrices of 32 × 32", "eigen", ["10000 × 32", "float32", "definite"], "cuSOLVER"),
    ("Eigendecomposition of one matrix of 1024 × 1024", "eigen", ["1 × 1024", "float32", "definite"], "cuSOLVER"),
    ("Schur form of 1000 matrices of 32 × 32, beside LAPACK on 16 cores", "schur", ["1000 × 32"], "LAPACK"),
    ("IC(0) of a 100³ grid, in float64", "sparse", ["7-point, 100³", "float64", "factor"], "cuSPARSE"),
    (
        "Preconditioned conjugate gradients on that grid",
        "sparse",
        ["7-point, 100³", "float64", "solve"],
        "cuSPARSE PCG",
    ),
]


def format_markdown(titles: list[str], lines: list[list[str]]) -> str:
    header, *body = (f"| {' | '.join(cells)} |\n" for cells in [titles, *lines])
    return "".join([header, "|---" * len(titles), "|\n", *body])


def render_headlines(tables: Tables) -> str:
    lines = []
    for title, name, label_values, peer_name in HEADLINES:
        [row] = (row for row in tables[name, "cuda"].rows if list(row.labels.values()) == label_values)
        ratio = row.compute_ratio(peer_name) or 0
        decimal_count = 2 if ratio < 2 else 1 if ratio < 10 else 0
        lines.append([title, format_number(row.peer_ms[peer_name]), format_time(row), f"{ratio:.{decimal_count}f}"])
    return format_markdown(["Work", "Peer, ms", "dspk, ms", "Ratio"], lines)


def format_provenance(sources: Iterable[Table]) -> str:
    """Names the hardware, software and date of `sources`, by runtime if they differ."""
    runtimes_by_text: dict[str, list[str]] = {}
    for table in sources:
        text = "; ".join(filter(None, [table.hardware, table.software, table.date]))
        runtimes_by_text.setdefault(text, []).append(table.runtime)
    if len(runtimes_by_text) == 1:
        return f"<sub>{next(iter(runtimes_by_text))}</sub>"
    return "<br>".join(f"<sub>{', '.join(runtimes)}: {text}</sub>" for text, runtimes in runtimes_by_text.items())


def render_layout(layout: Layout, tables: Tables) -> str:
    runtimes = [runtime for runtime in RUNTIMES if (layout.name, runtime) in tables]
    entries = [(row.labels | {"runtime": name}, row) for name in runtimes for row in tables[layout.name, name].rows]
    selectors = [selector.items() for column in layout.columns for selector in column.selectors]
    entries = [(labels, row) for labels, row in entries if any(selector <= labels.items() for selector in selectors)]

    def format_cell(column: Column, line_labels: Labels) -> str:
        queries = [(line_labels | selector).items() for selector in column.selectors]
        rows = [row for query in queries for labels, row in entries if query <= labels.items()]
        return column.formatter(*rows) if len(rows) == len(queries) else ""

    lines = []
    for key in dict.fromkeys(tuple(labels[name] for name in layout.label_titles) for labels, _ in entries):
        line_labels = dict(zip(layout.label_titles, key, strict=True))
        lines.append([*map(str, key), *(format_cell(column, line_labels) for column in layout.columns)])
    markdown = format_markdown([*layout.label_titles.values(), *(column.title for column in layout.columns)], lines)
    sources = {labels["runtime"]: tables[layout.name, str(labels["runtime"])] for labels, _ in entries}
    return f"{markdown}\n{format_provenance(sources.values())}\n"


def render_page(page: str, tables: Tables) -> str:
    """Replaces the text between each `<!-- table NAME -->` and the next `<!-- end -->`."""

    def render_block(match: re.Match[str]) -> str:
        body = render_headlines(tables) if match[1] == "headlines" else render_layout(LAYOUTS[match[1]], tables)
        return f"<!-- table {match[1]} -->\n{body}<!-- end -->"

    return re.sub(r"<!-- table (\w+) -->.*?<!-- end -->", render_block, page, flags=re.DOTALL)
