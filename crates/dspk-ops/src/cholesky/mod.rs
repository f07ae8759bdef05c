//! The shifted Cholesky factorisation. It is outside `dense` because `eigen` uses it, and `dense` uses `eigen`.

pub(crate) mod settings;
pub(crate) mod workspace;
