/// How eigenvalues are sorted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Order {
    /// Largest first.
    #[default]
    Descending,
    /// Smallest first, as in LAPACK and NumPy.
    Ascending,
    /// Largest absolute value first.
    DescendingMagnitude,
}

/// Which entries of a matrix are read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Triangle {
    /// All. The triangles are averaged, and it is an error if aᵢⱼ and aⱼᵢ differ by more than
    /// both 4 √ε √|aᵢᵢ aⱼⱼ| and 32 √n ε times the largest entry.
    #[default]
    Both,
    /// Those on and below the diagonal.
    Lower,
    /// Those on and above the diagonal.
    Upper,
}

/// What is computed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Compute {
    /// Eigenvalues and eigenvectors.
    #[default]
    ValuesAndVectors,
    /// Eigenvalues alone, which saves the memory of the vectors.
    ValuesOnly,
}

/// Options of the symmetric eigensolver.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct EigenOptions {
    /// How eigenvalues are sorted.
    pub order: Order,
    /// Whether eigenvectors are returned.
    pub compute: Compute,
    /// Which entries are read.
    pub triangle: Triangle,
    /// A pair is rotated while |a_pq| > `tolerance` √|a_pp a_qq|. A value below √n ε, such as the default of 0, is
    /// raised to √n ε.
    pub tolerance: f64,
    /// A matrix that needs more sweeps has not converged. 30 by default.
    pub max_sweeps: u32,
}

impl Default for EigenOptions {
    fn default() -> Self {
        Self {
            order: Order::default(),
            compute: Compute::default(),
            triangle: Triangle::default(),
            tolerance: 0.0,
            max_sweeps: 30,
        }
    }
}
