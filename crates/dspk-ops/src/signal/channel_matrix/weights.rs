//! The block sparsity of a dense, row-major matrix of weights.

#[derive(Clone, Copy)]
pub(super) struct Weights<'a> {
    pub values: &'a [f32],
    pub output_count: usize,
    pub input_count: usize,
}

impl<'a> Weights<'a> {
    /// The mean number of inputs that four consecutive outputs use, counted in runs of four.
    pub fn get_mean_input_count(self) -> usize {
        let tile_count = self.output_count.div_ceil(4);
        4 * (0..tile_count).map(|tile| self.find_used_runs(tile, [4, 4]).count()).sum::<usize>() / tile_count.max(1)
    }

    /// The runs of inputs in which a `tile` of outputs has a non-zero weight, for blocks of `shape`.
    pub fn find_used_runs(self, tile: usize, shape: [usize; 2]) -> impl Iterator<Item = usize> {
        let is_used = move |&run: &usize| self.get_block([tile, run], shape).flatten().any(|&weight| weight != 0.0);
        (0..self.input_count.div_ceil(shape[1])).filter(is_used)
    }

    /// The rows of one block of `height` outputs and `width` inputs, clipped to the matrix.
    pub fn get_block(self, [tile, run]: [usize; 2], [height, width]: [usize; 2]) -> impl Iterator<Item = &'a [f32]> {
        let get_range = |index: usize, len: usize, end: usize| (index * len).min(end)..((index + 1) * len).min(end);
        let (rows, columns) = (get_range(tile, height, self.output_count), get_range(run, width, self.input_count));
        rows.map(move |row| &self.values[row * self.input_count..][columns.clone()])
    }
}
