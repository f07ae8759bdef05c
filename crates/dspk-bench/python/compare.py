"""Times dspk and its peers, and writes the results as JSON for `results.py`. Times are in ms."""

import argparse
import sys
import tempfile
import time
import traceback
from pathlib import Path

import bench_awkward_shapes
import bench_eigen
import bench_events
import bench_python
import bench_schur
import bench_sparse
import bench_stages
import bench_sweep
import bench_whitening
import inputs
from recorder import DEFAULT_OUTPUT_PATH, Recorder
from result_file import RUNTIMES
from server import Context, Server

# For each part: the runtimes that it measures, and its benchmarks.
PARTS = {
    "eigen": (("cuda", "wgpu"), [bench_eigen.time_gpu_batches, bench_eigen.time_large_matrices]),
    "hard": (("cuda",), [bench_eigen.time_hard_inputs]),
    "whiten": (RUNTIMES, [bench_whitening.time_gpu_blocks, bench_whitening.time_steps]),
    "cpu": (("cpu",), [bench_eigen.time_cpu_batches, bench_whitening.time_cpu_blocks]),
    "files": (RUNTIMES, [bench_whitening.time_files]),
    "robustness": (RUNTIMES, [bench_whitening.time_robustness]),
    "growth": (RUNTIMES, [bench_whitening.time_channel_scaling]),
    "schur": (RUNTIMES, [bench_schur.time_schur_forms, bench_schur.time_variants]),
    "sparse": (RUNTIMES, [bench_sparse.time_grids, bench_sparse.time_row_scaling]),
    "stages": (RUNTIMES, [bench_stages.time_stages]),
    "events": (RUNTIMES, [bench_events.time_events]),
    "python": (RUNTIMES, [bench_python.time_calls, bench_python.time_get_traces]),
    "width": (RUNTIMES, [bench_awkward_shapes.time_awkward_shapes]),
    "sweep": (("cuda",), [bench_sweep.time_sweep]),
}
CUDA_PARTS = ("eigen", "hard", "whiten", "sweep")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; by default, all that can run")
    parser.add_argument("--output", type=Path, default=DEFAULT_OUTPUT_PATH, help="the result file to create or update")
    parser.add_argument("--binaries", type=Path, default=Path(__file__).parents[3] / "target/release")
    parser.add_argument("--scratch", type=Path, help="a directory with space for three times the longest file")
    parser.add_argument("--seconds", type=float, nargs="+", default=[0.1, 60, 600], help="durations of the files")
    parser.add_argument("--plot", type=Path, default=Path("eigen-sweep.png"))
    parser.add_argument("--runtimes", nargs="+", choices=RUNTIMES, default=RUNTIMES if inputs.HAS_CUDA else ["cpu"])
    arguments = parser.parse_args()
    available_parts = [
        part
        for part, (runtimes, _) in PARTS.items()
        if set(runtimes) & set(arguments.runtimes) and (inputs.HAS_CUDA or part not in CUDA_PARTS)
    ]
    if unavailable_parts := [part for part in arguments.parts if part not in available_parts]:
        parser.error(f"cannot run {unavailable_parts}: this machine and --runtimes allow {available_parts}")
    arguments.parts = arguments.parts or available_parts
    return arguments


def main() -> None:
    arguments, failed_benchmarks = parse_arguments(), []
    recorder = Recorder(arguments.output, "compare.py")
    with tempfile.TemporaryDirectory(dir=arguments.scratch) as scratch_directory:
        command = [arguments.binaries / "dspk-bench"]
        servers = [Server(command, runtime, Path(scratch_directory)) for runtime in arguments.runtimes]
        print(", ".join(f"{server.runtime}: {server.device_name}" for server in servers))
        context = Context(
            servers, recorder, arguments.binaries, Path(scratch_directory), arguments.seconds, arguments.plot
        )
        for part in arguments.parts:
            start = time.perf_counter()
            recorder.command = f"compare.py {part} --runtimes {' '.join(arguments.runtimes)}"
            for run_benchmark in PARTS[part][1]:
                # The benchmarks are independent, so one failure does not stop the rest.
                try:
                    run_benchmark(context)
                except Exception:  # noqa: BLE001
                    traceback.print_exc()
                    failed_benchmarks.append(f"{part} ({run_benchmark.__name__})")
            print(f"{part} took {time.perf_counter() - start:.0f} s", flush=True)
    if failed_benchmarks:
        sys.exit(f"failed: {', '.join(failed_benchmarks)}")


if __name__ == "__main__":
    main()
