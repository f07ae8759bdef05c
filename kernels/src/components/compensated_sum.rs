//! Compensated summation, whose error does not grow with the number of terms.

use cubecl::prelude::*;

use super::{
    float_bits::{
        from_high_word, get_float_format, get_high_word, is_finite_scalar, prevent_reassociation, round_scalar,
        set_nan_where,
    },
    indexing::{Single, wrap_scalar},
    reduction::{ReductionLayout, share_partials},
};

/// Products that are accumulated without compensation before they are added to the total.
const BLOCK_LEN: u32 = 16;

/// Kahan's step: adds `partial` to `total`, and leaves the rounding error in `partial` for the next terms.
#[cube]
pub fn add_compensated<F: Float, N: Size>(total: &mut Vector<F, N>, partial: &mut Vector<F, N>) {
    let previous = *total;
    *total = prevent_reassociation::<F, N>(previous + *partial);
    *partial -= prevent_reassociation::<F, N>(*total - previous);
}

/// The leading digits of `x`, few enough that their product with either part of another number is exact.
#[cube]
fn truncate_significand<F: Float>(x: F) -> F {
    let format = get_float_format::<F>();
    let mask = comptime![if format.digits < 32 { u32::MAX << 12 } else { u32::MAX }];
    let word = get_high_word::<F, Single>(wrap_scalar::<F>(x)) & wrap_scalar::<u32>(mask.runtime());
    from_high_word::<F, Single>(word).extract(0usize)
}

/// The unevaluated sum `high` + `low`, where `low` accumulates the rounding errors of `high`. Unlike
/// [`add_compensated()`], it is exact when a term exceeds the total, as in a residual.
#[derive(CubeType)]
pub struct CompensatedSum<F: Float> {
    pub high: F,
    pub low: F,
    term_count: u32,
}

#[cube]
impl<F: Float> CompensatedSum<F> {
    pub fn new(initial: F) -> CompensatedSum<F> {
        CompensatedSum::<F> { high: initial, low: F::new(0.0f32), term_count: 0u32 }
    }

    /// Adds `term` to `high` by Knuth's two-sum, and returns the rounding error.
    fn add_two_sum(&mut self, term: F) -> F {
        let raw_sum = self.high + term;
        let sum = round_scalar::<F>(raw_sum);
        let addend = round_scalar::<F>(sum - self.high);
        let error = round_scalar::<F>(self.high - round_scalar::<F>(sum - addend)) + round_scalar::<F>(term - addend);
        // `round_scalar` can turn NaN into a number.
        let is_invalid = wrap_scalar::<bool>(!is_finite_scalar::<F>(raw_sum));
        self.high = set_nan_where::<F, Single>(is_invalid, wrap_scalar::<F>(sum)).extract(0usize);
        error
    }

    pub fn add_exactly(&mut self, term: F) {
        let error = self.add_two_sum(term);
        self.low += error;
    }

    /// Adds the two parts of another sum.
    pub fn add_parts(&mut self, high: F, low: F) {
        self.low += low;
        self.add_exactly(high);
    }

    pub fn add_product(&mut self, a: F, b: F) {
        self.add_uncounted(a, b);
        self.count_terms(1usize);
    }

    /// Adds `a b` without a branch. `count_terms` must follow.
    pub fn add_uncounted(&mut self, a: F, b: F) {
        self.low = fma(a, b, self.low);
    }

    /// Records `term_count` more terms, always the same power of two, and compensates at the end of a block.
    pub fn count_terms(&mut self, #[comptime] term_count: usize) {
        self.term_count += comptime![term_count as u32];
        if self.term_count % BLOCK_LEN == 0 {
            let error = self.add_two_sum(self.low);
            self.low = error;
        }
    }

    /// Adds `a b` in about twice the precision. It splits the factors, because not every driver fuses `fma`.
    pub fn add_product_exactly(&mut self, a: F, b: F) {
        let a_high = truncate_significand::<F>(a);
        let b_high = truncate_significand::<F>(b);
        let a_low = round_scalar::<F>(a - a_high);
        let b_low = round_scalar::<F>(b - b_high);
        self.add_exactly(a_high * b_high);
        self.add_exactly(a_high * b_low);
        self.add_exactly(a_low * b_high);
        self.low += a_low * b_low;
    }

    /// Reduces the sums of `lane_count` consecutive units, in about twice the precision. Their bits may differ.
    pub fn reduce_plane(&mut self, #[comptime] lane_count: usize) {
        #[unroll]
        for step in 0..comptime![lane_count.ilog2()] {
            let high = plane_shuffle_xor(self.high, comptime![1u32 << step]);
            let low = plane_shuffle_xor(self.low, comptime![1u32 << step]);
            self.add_parts(high, low);
        }
    }

    /// Reduces the sums of a whole cube of `unit_count` units. Every unit gets the same bits.
    pub fn reduce_cube(&mut self, #[comptime] unit_count: usize, #[comptime] plane_size: usize) {
        let layout = comptime![ReductionLayout::from_unit_count(unit_count, plane_size)];
        self.reduce_plane(layout.lane_count);
        let highs = share_partials::<F>(self.high, layout);
        let lows = share_partials::<F>(self.low, layout);
        self.high = highs[0];
        self.low = lows[0];
        for segment in 1..layout.segment_count {
            self.add_parts(highs[segment], lows[segment]);
        }
    }

    pub fn get_total(&self) -> F {
        self.high + self.low
    }
}
