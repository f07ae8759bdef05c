use std::{sync::mpsc::sync_channel, thread};

use cubecl::bytes::Bytes;
use dspk_ops::{Buffer, Device, EigenOptions, symmetric_eigen_batched};

use super::operations;
use crate::{Suite, add_tests};

pub(super) fn register(suite: &mut Suite) {
    add_tests!(suite, shared_plan_gives_identical_bits_on_all_threads, work_is_ordered_across_threads);
}

fn shared_plan_gives_identical_bits_on_all_threads(device: &Device) {
    for (name, operation) in &operations::create_operations(device) {
        let expected = operation().unwrap();
        assert!(!expected.is_empty(), "{name}");
        thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| assert!(operation().unwrap() == expected, "{name}"));
            }
        });
    }
}

/// One thread rewrites the same buffer for each round, and another solves it. Neither waits for the device.
fn work_is_ordered_across_threads(device: &Device) {
    const BATCH: usize = 2000;
    let scaled = |round: u16| {
        (0..BATCH * 25).map(|index| if index % 25 % 6 == 0 { round.into() } else { 0f32 }).collect::<Vec<_>>()
    };
    let (input_sender, inputs) = sync_channel(0);
    let (result_sender, results) = sync_channel(0);
    thread::scope(|scope| {
        scope.spawn(move || {
            for matrices in inputs {
                result_sender
                    .send(symmetric_eigen_batched(&matrices, &EigenOptions::default()).unwrap().values)
                    .unwrap();
            }
        });
        let matrices = Buffer::<f32>::from_handle(device, device.client().empty(BATCH * 100), &[BATCH, 5, 5]).unwrap();
        for round in 1..30 {
            device.client().write(matrices.handle(), Bytes::from_elems(scaled(round)));
            input_sender.send(matrices.clone()).unwrap();
            let values = results.recv().unwrap().to_vec().unwrap();
            assert!(values.iter().all(|value| (value - f32::from(round)).abs() < 1e-3), "round {round}");
        }
        drop(input_sender);
    });
}
