use std::{fs, iter, thread};

use cubecl::{MemoryScope, MemoryUsage};
use dspk_ops::{Buffer, Device, EigenOptions, Error, Runtime, signal::Fir, symmetric_eigen_batched};

use super::{heap, operations};
use crate::Suite;

pub(super) fn register(suite: &mut Suite) {
    // A real GPU can be filled only while nothing else uses it.
    let is_gpu = suite.device.as_ref().is_ok_and(|device| !uses_host_memory(device));
    suite.add_isolated_test(
        is_gpu,
        "faults::memory::out_of_memory_returns_error_and_device_remains_usable",
        out_of_memory_returns_error_and_device_remains_usable,
    );
    suite.add_isolated_test(
        false,
        "faults::memory::repeated_calls_and_threads_do_not_leak",
        repeated_calls_and_threads_do_not_leak,
    );
    suite.add_isolated_test(false, "faults::memory::growing_results_do_not_leak", growing_results_do_not_leak);
    if suite.runtime == Runtime::Cpu {
        suite.add_isolated_test(
            false,
            "faults::memory::every_failed_allocation_is_reported",
            every_failed_allocation_is_reported,
        );
    }
}

fn uses_host_memory(device: &Device) -> bool {
    device.capabilities().cpu_core_count.is_some() || device.name().starts_with("llvmpipe")
}

fn get_memory_usage(device: &Device) -> MemoryUsage {
    device.client().memory_report(MemoryScope::Device).usage()
}

fn upload_identities(device: &Device, batch: usize) -> Buffer<f32> {
    let entries: Vec<_> = (0..batch * 25).map(|index| f32::from(index % 25 % 6 == 0)).collect();
    device.upload(&entries, &[batch, 5, 5]).unwrap()
}

fn solve_identities(matrices: &Buffer<f32>) -> dspk_ops::Result<()> {
    let values = symmetric_eigen_batched(matrices, &EigenOptions::default())?.values.to_vec()?;
    assert!(values.iter().all(|value| (value - 1.0).abs() < 1e-5));
    Ok(())
}

/// Limits the process to `extra_bytes` more than its current data size.
fn limit_host_memory(extra_bytes: u64) {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let kibibytes =
        status.lines().find_map(|line| line.strip_prefix("VmData:")?.trim_end_matches("kB").trim().parse().ok());
    let limit = 1024 * kibibytes.unwrap_or(0u64) + extra_bytes;
    // SAFETY: the call only reads the limit.
    assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_DATA, &libc::rlimit { rlim_cur: limit, rlim_max: limit }) }, 0);
}

fn out_of_memory_returns_error_and_device_remains_usable(device: &Device) {
    const PAGE_BYTES: usize = 96 << 20;
    let matrices = upload_identities(device, 700_000);
    solve_identities(&matrices.slice_leading_rows(1000).unwrap()).unwrap();
    if uses_host_memory(device) {
        limit_host_memory(4 * PAGE_BYTES as u64 + PAGE_BYTES as u64 / 2);
    }
    let filler =
        |bytes: usize| Buffer::<u8>::empty(device, &[bytes]).and_then(|filler| filler.check().map(|()| filler));
    // A failure frees the pool's empty pages, after which an allocation can succeed again.
    let mut fillers: Vec<_> =
        (0..3).flat_map(|_| iter::repeat_with(|| filler(PAGE_BYTES)).map_while(Result::ok)).collect();
    let outcomes = [filler(PAGE_BYTES).map(drop), filler(1200 << 20).map(drop), solve_identities(&matrices)];
    assert!(outcomes.iter().all(|outcome| matches!(outcome, Err(Error::OutOfMemory(_)))), "{outcomes:?}");
    // Now the device allocation of an upload succeeds, but its staging allocation may fail.
    fillers.pop();
    if let Err(error) = Buffer::<u8>::from_fill_fn(device, &[63 << 20], |_| Ok(())).and_then(|buffer| buffer.wait()) {
        assert!(error.to_string().contains("cannot allocate"), "{error}");
    }
    drop(fillers);
    solve_identities(&matrices.slice_leading_rows(1000).unwrap()).unwrap();
}

fn every_failed_allocation_is_reported(device: &Device) {
    // Recordings are read on this stream too. With no pool, each buffer is one allocation.
    let run_unpooled = |work: &(dyn Fn() -> dspk_ops::Result<Vec<f32>> + Sync)| {
        Device::on_side_stream(0, || device.client().memory_dedicated_allocation((), |()| work()))
    };
    for (name, operation) in &operations::create_operations(device) {
        let expected = run_unpooled(operation).unwrap();
        let outcomes: Vec<_> =
            (0..).map_while(|index| heap::run_with_failed_allocation(index, || run_unpooled(operation))).collect();
        assert!(!outcomes.is_empty(), "{name}");
        for (index, outcome) in outcomes.into_iter().enumerate() {
            match outcome {
                Ok(result) => assert!(result == expected, "{name} is wrong without allocation {index}"),
                Err(error) => assert!(matches!(error, Error::OutOfMemory(_)), "{name}, allocation {index}: {error}"),
            }
        }
        assert!(run_unpooled(operation).unwrap() == expected, "{name}");
    }
}

fn repeated_calls_and_threads_do_not_leak(device: &Device) {
    let signal = device.upload(&vec![1f32; 40_000], &[40_000, 1]).unwrap();
    let double = Fir::from_taps(device, &[2.0]).unwrap();
    let call = |samples: usize| {
        let doubled = double.apply(&signal.slice_leading_rows(samples).unwrap()).unwrap();
        assert_eq!(doubled.to_vec().unwrap(), vec![2.0; samples]);
    };
    // Each round has new sizes, and more of them than CubeCL keeps launch parameters for.
    let call_count = if uses_host_memory(device) { 600 } else { 5000 };
    let round = |first: usize| {
        (first..first + call_count).for_each(call);
        (0..50).for_each(|_| thread::scope(|scope| scope.spawn(|| call(first)).join().unwrap()));
    };
    round(30_000);
    let reserved_bytes = get_memory_usage(device).bytes_reserved;
    let growth = heap::count_leaked_allocations(|| round(30_000 - call_count));
    // wgpu frees its records of past launches only periodically.
    assert!(growth < 40 || device.runtime() == Runtime::Wgpu, "{growth} more allocations on the host");
    assert!(get_memory_usage(device).bytes_reserved <= reserved_bytes);
}

fn growing_results_do_not_leak(device: &Device) {
    const MAX_LEN: usize = 1 << 20;
    let bytes = device.upload(&vec![7u8; MAX_LEN], &[MAX_LEN]).unwrap();
    let before = get_memory_usage(device).bytes_reserved;
    for len in (MAX_LEN / 2..MAX_LEN).step_by(2001) {
        assert_eq!(bytes.slice_leading_rows(len).unwrap().into_host().unwrap().last(), Some(&7));
    }
    assert!(get_memory_usage(device).bytes_reserved - before < 12 * MAX_LEN as u64);
}
