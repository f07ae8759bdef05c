//! Local references.

use dspk_ops::{Device, Error, Probe, signal::*};
use dspk_tests::{error_metrics::*, matrices::create_rng, signals::*};
use rand::seq::index::sample;

use crate::{
    Suite, add_tests, assert_error_contains,
    signal::{CENTRES, download_block, generate_counts, upload_block},
};

pub(super) fn register(suite: &mut Suite) {
    add_tests!(
        suite,
        local_references_match_sorted_reference,
        annulus_uses_distance_shank_and_kind,
        invalid_neighbours_return_errors
    );
}

fn local_references_match_sorted_reference(device: &Device) {
    let rng = &mut create_rng(4);
    for (index, max_len) in [1, 6, 8, 13, 32, 33, 90].into_iter().enumerate() {
        let (channel_count, signal) = (101, generate_counts(43, 101, 0.0));
        let lists: Vec<_> =
            (0..channel_count).map(|i| sample(rng, channel_count, i % (max_len + 1)).into_vec()).collect();
        for (centre, compute_centre) in CENTRES.into_iter().take(if index % 2 == 1 { 3 } else { 2 }) {
            let reference = LocalReference::from_neighbours(device, centre, &lists).unwrap();
            let actual = download_block(reference.apply(&upload_block(device, &signal)));
            let error = compute_max_abs(&(actual - subtract_neighbours(&signal, &lists, compute_centre)));
            assert!(error <= if centre == Centre::Mean { 1e-3 } else { 0.0 }, "{centre:?} of {max_len}: {error:e}");
        }
    }
}

fn annulus_uses_distance_shank_and_kind(device: &Device) {
    let mut probe = Probe::from_positions(&(0..16).map(|index| [0.0, 10.0 * f64::from(index)]).collect::<Vec<_>>());
    let find_lists =
        |fewest, probe: &Probe| Annulus { inner: 10.0, outer: 30.0, fewest }.find_neighbours(probe).unwrap();
    assert_eq!(find_lists(0, &probe)[5], [3, 7, 2, 8]);
    assert_eq!(find_lists(5, &probe)[5], [3, 7, 2, 8, 1]);
    assert_eq!(find_lists(3, &probe)[0], [2, 3, 4]);
    probe.channels[3].excluded = true;
    probe.channels[7].kind = 1;
    probe.channels[14..].iter_mut().for_each(|channel| channel.shank = 1);
    let lists = find_lists(0, &probe);
    assert_eq!([3, 5, 7, 12, 15].map(|channel| &lists[channel][..]), [&[][..], &[2, 8], &[], &[10, 9], &[]]);

    let (signal, annulus) = (generate_counts(20, 16, 0.0), Annulus::default());
    for (centre, compute_centre) in CENTRES {
        let mut expected = subtract_neighbours(&signal, &annulus.find_neighbours(&probe).unwrap(), compute_centre);
        expected.col_mut(3).fill(0.0);
        let reference = LocalReference::new(device, centre, &probe, &annulus).unwrap();
        assert!(compute_max_abs(&(download_block(reference.apply(&upload_block(device, &signal))) - expected)) < 1e-3);
    }
}

fn invalid_neighbours_return_errors(device: &Device) {
    let positioned = Probe::from_positions(&generate_two_column_positions(4));
    let create_reference = |probe: &Probe, inner| {
        LocalReference::new(device, Centre::Median, probe, &Annulus { inner, ..Annulus::default() })
    };
    assert_error_contains(create_reference(&Probe::from_channel_count(4), 30.0), "positions");
    assert_error_contains(create_reference(&positioned, 60.0), "inner < outer");
    assert_error_contains(create_reference(&positioned, f64::NAN), "NaN");
    assert_error_contains(
        create_reference(&positioned, 30.0).unwrap().apply(&upload_block(device, &generate_counts(2, 3, 0.0))),
        "(samples, 4)",
    );
    let from_lists = |lists: &[Vec<usize>]| LocalReference::from_neighbours(device, Centre::Mean, lists);
    assert_error_contains(from_lists(&[vec![1]]), "neighbour of channel 0 is 1");
    assert!(matches!(from_lists(&[vec![1, 1], vec![]]), Err(Error::DuplicateIndex { index: 1, .. })));
    assert_error_contains(from_lists(&[]), "got 0");
}
