"""Threads, forks, Ctrl-C, exit status and the command."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import dspk
import pytest
from numpy.testing import assert_array_equal
from synthetic import RATE, generate_spd


def test_concurrent_results_equal_sequential_results(device, synthetic):
    whitener = dspk.Whitener(RATE, device=device).fit(synthetic.samples)

    def compute_result(seed):
        if seed % 4 == 0:
            return dspk.Whitener(RATE, device=device).fit(synthetic.samples[seed:]).components_
        if seed % 4 == 1:
            return whitener.transform(synthetic.samples[seed * 1500 :])
        return dspk.eigh(generate_spd(50, 5, dtype="float32", seed=seed), device=device).eigenvectors

    with ThreadPoolExecutor(8) as pool:
        for seed, result in enumerate(list(pool.map(compute_result, range(32)))):
            assert_array_equal(result, compute_result(seed))


def test_threads_can_add_to_one_fit(synthetic):
    whitener, moments = dspk.Whitener(), dspk.CovarianceAccumulator()
    with ThreadPoolExecutor(7) as pool:
        list(
            pool.map(
                lambda block: (whitener.partial_fit(block), moments.add(block)), synthetic.samples.reshape(14, -1, 40)
            )
        )
    assert whitener.n_samples_seen_ == moments.n_samples == len(synthetic.samples)


def test_gil_is_released_during_a_call(run_script):
    # With this interval, the interpreter never preempts a thread, so only dspk can release the GIL.
    assert "ran" in run_script("""
        import sys, threading
        a = np.eye(5)
        dspk.eigh(a)
        sys.setswitchinterval(1e6)
        go, ran = threading.Event(), []
        threading.Thread(target=lambda: go.wait() and ran.append("ran")).start()
        go.set()
        for _ in range(100_000):
            if not ran:
                dspk.eigh(a)
        print(ran)
    """)


# None of these can finish before the signal arrives.
LONG_CALLS = {
    "transform": "summed.apply(np.broadcast_to(row, (10**9, 64)), int16_scale=1, out=out)",
    "fit": "dspk.Whitener(preset='spikeinterface', fit_samples=[(0, 10**11)]).fit(np.broadcast_to(row, (10**11, 64)))",
    "batch": "dspk.eigvalsh(np.broadcast_to(np.diag(row) + 1.0, (10**9, 64, 64)))",
    "one matrix": "dspk.eigvalsh(np.random.default_rng(0).normal(size=(6000, 6000)), device='cpu')",
}


@pytest.mark.parametrize("name", LONG_CALLS)
def test_sigint_raises_keyboard_interrupt_in_a_long_call(run_script, name):
    assert "stopped" in run_script(f"""
        import os, signal, threading
        row = np.arange(64, dtype="int16")
        summed, out = dspk.Pipeline().mix(np.ones((1, 64))), np.zeros((10**9, 1), "int16")
        dspk.eigh(np.eye(5))
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer({2.5 if name == "one matrix" else 1}, os.kill, (os.getpid(), signal.SIGINT)).start()
        try:
            {LONG_CALLS[name]}
        except KeyboardInterrupt:
            print("stopped" if out[-1] == 0 else "finished")
        assert np.allclose(dspk.eigvalsh(np.eye(5)), 1)
    """)


def test_fork_works_before_first_use_and_raises_after(run_script, device):
    output = run_script(
        """
        import os, sys

        def run_in_fork():
            global whitener
            sys.stdout.flush()
            if (child := os.fork()) == 0:
                try:
                    print(dspk.eigvalsh(np.eye(2, dtype="f4") * 3).round(3))
                except RuntimeError as error:
                    print(error, whitened.sum() == total, whitener.components_.shape)
                    del whitener
                sys.exit(0)
            assert os.waitpid(child, 0)[1] == 0

        run_in_fork()
        whitener = dspk.Whitener()
        whitened = whitener.fit_transform(np.random.default_rng(0).normal(size=(500, 4)))
        total = whitened.sum()
        run_in_fork()
        print("parent", dspk.eigvalsh(np.eye(2, dtype="f4")).round(3))
        """,
        DSPK_RUNTIME=device,
    )
    before, after, parent = output.splitlines()
    assert before == "[3. 3.]" and parent == "parent [1. 1.]"
    assert "'spawn'" in after and after.endswith("True (4, 4)")


@pytest.mark.parametrize(
    ("last_statement", "status"),
    [("", 0), ("sys.exit(3)", 3), ("threading.Thread(target=loop_forever, daemon=True).start(); time.sleep(0.3)", 0)],
)
def test_interpreter_exit_runs_handlers_and_preserves_status(run_script, tmp_path, device, last_statement, status):
    output = run_script(
        f"""
        import atexit, sys, threading, time
        def loop_forever():
            while True:
                dspk.eigh(np.ones((2000, 5, 5), "f4"))
        atexit.register(print, "cleaned up")
        unflushed = open("unflushed.txt", "w")
        unflushed.write("written")
        dspk.eigh(np.ones((2000, 5, 5), "f4"))
        {last_statement}
        """,
        status=status,
        DSPK_RUNTIME=device,
        XDG_CACHE_HOME=str(tmp_path),
    )
    assert output == "cleaned up\n"
    # A running thread keeps a script's globals alive, so Python never closes their files.
    assert "Thread" in last_statement or (tmp_path / "unflushed.txt").read_text() == "written"


def test_import_loads_no_optional_dependency(run_script):
    assert run_script("import sys; print({'torch', 'scipy', 'sklearn', 'dask'} & set(sys.modules))") == "set()\n"


def test_module_runs_the_command():
    def run_command(*arguments):
        return subprocess.run([sys.executable, "-m", "dspk", *arguments], capture_output=True, text=True, check=False)

    assert run_command("--version").stdout == f"dspk {dspk.__version__}\n"
    failed = run_command("eigh", "missing.npy", "-o", "out.npz")
    assert failed.returncode == 1 and "missing.npy" in failed.stderr


def test_device_is_listed_and_usable_after_memory_release(device):
    assert dspk.Device(device) in dspk.devices() and dspk.Device(f"{device}:0").runtime == device
    dspk.Device(device).release_memory()
    assert_array_equal(dspk.eigvalsh(generate_spd(1, dtype="f4") * 0, device=device), [0])


def test_stubs_match_the_extension_module(tmp_path):
    check = [sys.executable, "-m", "mypy.stubtest", "--allowlist", tmp_path / "allowlist", "dspk._dspk"]
    (tmp_path / "allowlist").write_text("dspk._dspk.__all__")
    process = subprocess.run(check, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stdout
