use std::thread;

use dspk_ops::{
    ArraySamples, Buffer, CancellationToken, Capabilities, Device, EigenOptions, Error, Recording, Samples,
    eigen::EigenPlan, pipeline::Pipeline, symmetric_eigen,
};
use ndarray::{Array, Array2, ArrayD, Ix1, Ix3, s};

use crate::{Suite, add_tests, assert_error_contains};

pub(crate) fn register(suite: &mut Suite) {
    add_tests!(
        suite,
        upload_and_download_round_trip,
        row_views_share_memory,
        write_changes_no_clone_or_view,
        write_to_unshared_buffer_is_in_place,
        host_view_is_independent_of_later_writes,
        invalid_shapes_return_matchable_errors,
        failed_allocation_returns_error_and_device_remains_usable,
        external_client_and_handles_are_accepted,
        all_threads_use_one_stream,
        input_over_loop_limit_is_rejected,
        cancelled_operation_returns_error_and_device_remains_usable,
        ndarray_round_trips_with_any_strides,
        array_samples_equal_row_major_samples,
    );
}

fn upload_and_download_round_trip(device: &Device) {
    for len in [0, 1, 3, 1001] {
        let values: Vec<i16> = (0..len).map(|i| i * 7 - 3000).collect();
        let buffer = device.upload_vector(&values).unwrap();
        assert_eq!(buffer.to_vec().unwrap(), values);
        assert_eq!(*buffer.clone().into_host().unwrap(), values);
        let mut copy = vec![0; values.len()];
        buffer.copy_to_slice(&mut copy).unwrap();
        assert_eq!(copy, values);

        let bytes: Vec<u8> = values.iter().map(|&value| value as u8).collect();
        let fill = |target: &mut [u8]| {
            target.copy_from_slice(&bytes);
            Ok(())
        };
        assert_eq!(Buffer::from_fill_fn(device, &[bytes.len()], fill).unwrap().to_vec().unwrap(), bytes);
    }
    let matrix = device.upload(&[1f32, 2.0, 3.0, 4.0, 5.0, 6.0], &[3, 2]).unwrap();
    assert_eq!(matrix.slice_leading_rows(2).unwrap().to_vec().unwrap(), [1.0, 2.0, 3.0, 4.0]);
    assert_eq!(matrix.reshape(&[2, 3]).unwrap().shape(), [2, 3]);
}

fn row_views_share_memory(device: &Device) {
    let entries: Vec<u32> = (0..4 * 128).collect();
    let buffer = device.upload(&entries, &[4, 128]).unwrap();
    let view = buffer.slice_rows(1..3).unwrap();
    assert_eq!((view.shape(), view.to_vec().unwrap()), (&[2, 128][..], entries[128..384].to_vec()));
    assert!(view.shares_memory_with(&buffer));
    assert!(buffer.slice_rows(2..2).unwrap().to_vec().unwrap().is_empty());
    assert_error_contains(buffer.slice_rows(3..5), "row_count must be from 0 to 4, got 5");
    assert_error_contains(buffer.reshape(&[512]).unwrap().slice_rows(1..2), "must be aligned");
}

fn write_changes_no_clone_or_view(device: &Device) {
    let entries: Vec<u32> = (0..4 * 128).collect();
    let buffer = device.upload(&entries, &[4, 128]).unwrap();
    let aliases = [
        buffer.clone(),
        buffer.reshape(&[512]).unwrap(),
        buffer.slice_leading_rows(1).unwrap(),
        buffer.slice_rows(1..3).unwrap(),
        Buffer::from_handle(device, buffer.handle().clone(), &[7]).unwrap(),
    ];
    for mut alias in aliases {
        let replacement = vec![u32::MAX; alias.len()];
        alias.write(replacement.clone()).unwrap();
        assert_eq!(alias.to_vec().unwrap(), replacement);
        assert_eq!(buffer.to_vec().unwrap(), entries);
    }
}

fn write_to_unshared_buffer_is_in_place(device: &Device) {
    let mut buffer = device.upload_vector(&[1u8, 2, 3]).unwrap();
    buffer.wait().unwrap();
    let get_allocation_id = |buffer: &Buffer<u8>| buffer.handle().clone().binding().claim_key().0;
    let allocation_id = get_allocation_id(&buffer);
    buffer.write(vec![4, 5, 6]).unwrap();
    assert!(get_allocation_id(&buffer) == allocation_id);
    assert_eq!(buffer.to_vec().unwrap(), [4, 5, 6]);
}

fn host_view_is_independent_of_later_writes(device: &Device) {
    let mut buffer = device.upload_vector(&[1u32; 16]).unwrap();
    let (first, second) = buffer.clone().into_host_with(buffer.reshape(&[4, 4]).unwrap()).unwrap();
    let views = [buffer.clone().into_host().unwrap(), buffer.start_read().unwrap()().unwrap(), first, second];
    device.client().write(buffer.handle(), cubecl::bytes::Bytes::from_elems(vec![2u32; 16]));
    assert_eq!(buffer.to_vec().unwrap(), [2; 16]);
    buffer.write(vec![3; 16]).unwrap();
    assert_eq!(buffer.to_vec().unwrap(), [3; 16]);
    assert!(views.iter().all(|view| **view == [1; 16]));

    // A plan overwrites its result in place.
    let mut plan = EigenPlan::<f32>::new(device, &[1, 1], &EigenOptions::default()).unwrap();
    let mut solve = |value: f32| plan.run(&device.upload(&[value], &[1, 1]).unwrap()).unwrap().values.clone();
    let view = solve(4.0).into_host().unwrap();
    approx::assert_relative_eq!(solve(16.0).to_vec().unwrap()[0], 16.0);
    approx::assert_relative_eq!(view[0], 4.0);
}

fn invalid_shapes_return_matchable_errors(device: &Device) {
    let mut buffer = device.upload(&[0f32; 6], &[3, 2]).unwrap();
    assert!(matches!(buffer.reshape(&[4, 2]), Err(Error::LengthMismatch { expected: 8, actual: 6, .. })));
    assert!(matches!(buffer.write(vec![0.0; 5]), Err(Error::LengthMismatch { expected: 6, actual: 5, .. })));
    assert!(matches!(buffer.copy_to_slice(&mut [0.0; 7]), Err(Error::LengthMismatch { expected: 6, actual: 7, .. })));
    assert!(matches!(buffer.slice_leading_rows(4), Err(Error::InvalidParameter { value, .. }) if value == "4"));
    assert_error_contains(Buffer::<f32>::from_handle(device, buffer.handle().clone(), &[1000]), "at least 4000 bytes");
    assert!(matches!(Buffer::<f32>::empty(device, &[usize::MAX, 2]), Err(Error::OutOfMemory(_))));
}

fn failed_allocation_returns_error_and_device_remains_usable(device: &Device) {
    let small = device.restrict_capabilities(Capabilities { max_buffer_bytes: 1 << 20, ..*device.capabilities() });
    assert!(matches!(Buffer::<f32>::empty(&small, &[1000, 1000]), Err(Error::OutOfMemory(_))));

    // No device has a petabyte. CubeCL detects that asynchronously, and records the failure on the handle.
    let unallocated = Buffer::<f32>::from_handle(device, device.client().empty(1 << 50), &[2, 2]).unwrap();
    let result = symmetric_eigen(&unallocated, &EigenOptions::default());
    assert!(matches!(result, Err(Error::OutOfMemory(_))), "{result:?}");
    external_client_and_handles_are_accepted(device);
}

fn external_client_and_handles_are_accepted(device: &Device) {
    let client = device.client().clone();
    let handle = client.create_from_slice(bytemuck::cast_slice(&[1f32, 0.0, 0.0, 4.0]));
    let external = Device::from_client(client.clone(), device.runtime());
    assert_eq!(external.get_stream_id(), handle.stream);
    let matrix = Buffer::<f32>::from_handle(&external, handle, &[2, 2]).unwrap();
    let eigen = symmetric_eigen(&matrix, &EigenOptions::default()).unwrap();
    let bytes = client.read_one(eigen.values.handle().clone()).unwrap();
    approx::assert_relative_eq!(bytemuck::cast_slice::<u8, f32>(&bytes[..8]), &[4.0, 1.0][..]);
}

fn all_threads_use_one_stream(device: &Device) {
    let get_stream = || Buffer::<f32>::empty(device, &[1]).unwrap().handle().stream;
    let streams = [(); 3].map(|()| thread::scope(|scope| scope.spawn(get_stream).join().unwrap()));
    assert_eq!(streams, [get_stream(); 3]);
    let side_streams = [0, 1].map(|index| Device::on_side_stream(index, get_stream));
    assert!(side_streams[0] != side_streams[1] && !side_streams.contains(&get_stream()));
}

fn input_over_loop_limit_is_rejected(device: &Device) {
    let emulated = device.restrict_capabilities(Capabilities { max_loop_iterations: 65_535, ..*device.capabilities() });
    let matrix = emulated.upload(&vec![0f32; 1024 * 1024], &[1024, 1024]).unwrap();
    assert_error_contains(symmetric_eigen(&matrix, &EigenOptions::default()), "truncates loops after 65535");
}

fn cancelled_operation_returns_error_and_device_remains_usable(device: &Device) {
    let matrix = device.upload(&[2f32], &[1, 1]).unwrap();
    let solve = || symmetric_eigen(&matrix, &EigenOptions::default());
    let token = CancellationToken::new();
    token.run(solve).unwrap();
    thread::scope(|scope| drop(scope.spawn(|| token.cancel())));
    assert!(matches!(token.run(solve), Err(Error::Cancelled)));
    approx::assert_relative_eq!(solve().unwrap().values.to_vec().unwrap()[0], 2.0);
}

fn ndarray_round_trips_with_any_strides(device: &Device) {
    let array = Array::from_iter(0..60i16).into_shape_with_order((3, 4, 5)).unwrap();
    for view in [array.view(), array.t(), array.slice(s![..;-1, 1..;2, ..3]), array.slice(s![.., 0..0, ..])] {
        let buffer = Buffer::from_ndarray(device, &view).unwrap();
        assert_eq!(buffer.to_vec().unwrap(), view.iter().copied().collect::<Vec<_>>());
        assert_eq!(buffer.to_ndarray::<Ix3>().unwrap(), view);
        let dynamic: ArrayD<i16> = buffer.to_ndarray().unwrap();
        assert_eq!(dynamic, view.into_dyn());
        assert!(matches!(buffer.to_ndarray::<Ix1>(), Err(Error::ShapeMismatch { actual, .. }) if actual.len() == 3));
    }
}

fn array_samples_equal_row_major_samples(device: &Device) {
    let by_channel = Array2::from_shape_fn((3, 500), |(channel, sample)| (sample * 7 + channel) as i16);
    let row_major: Vec<_> = by_channel.t().iter().copied().collect();
    let (array, samples) = (ArraySamples::new(by_channel.t(), 1e3), Samples::new(&row_major, 3, 1e3).unwrap());
    assert_eq!(array.layout(), samples.layout());
    let pipeline = Pipeline::new(device, &array.layout(), &[0, 1, 2].map(Some)).unwrap();
    let expected: Vec<_> = row_major[300..1200].iter().map(|&value| f32::from(value)).collect();
    assert_eq!(pipeline.read(&array, 100..400).unwrap().to_vec().unwrap(), expected);
    assert!(array.read(499, &mut [0; 12]).is_err());
}
