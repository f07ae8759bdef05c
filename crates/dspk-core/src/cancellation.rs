//! Cancelling operations from another thread.

use std::{
    cell::RefCell,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use crate::error::{Error, Result};

thread_local! {
    static CURRENT: RefCell<Option<CancellationToken>> = const { RefCell::new(None) };
}

/// Cancels the operations inside [`run`](Self::run). Clones share the state.
///
/// Operations poll it between launches and before each read from the device: at every sweep, iteration or block.
#[derive(Clone, Debug, Default)]
pub struct CancellationToken(Arc<AtomicBool>);

impl CancellationToken {
    /// A token that is not cancelled.
    pub fn new() -> Self {
        Self::default()
    }

    /// The token of the enclosing [`run`](Self::run), to pass to a worker thread, or else a new one.
    pub fn get_current() -> Self {
        CURRENT.with_borrow(Clone::clone).unwrap_or_default()
    }

    /// Calls `work`, whose operations fail with [`Error::Cancelled`] once this token is cancelled.
    pub fn run<T>(&self, work: impl FnOnce() -> T) -> T {
        struct RestoreGuard(Option<CancellationToken>);
        impl Drop for RestoreGuard {
            fn drop(&mut self) {
                CURRENT.set(self.0.take());
            }
        }
        let _outer = RestoreGuard(CURRENT.replace(Some(self.clone())));
        work()
    }

    /// Requests cancellation, from any thread.
    pub fn cancel(&self) {
        self.0.store(true, Relaxed);
    }

    /// Whether [`cancel`](Self::cancel) has been called.
    pub fn is_cancelled(&self) -> bool {
        self.0.load(Relaxed)
    }

    /// Fails with [`Error::Cancelled`] if the token of the enclosing [`run`](Self::run) is cancelled.
    pub fn check_current() -> Result<()> {
        let is_cancelled = CURRENT.with_borrow(|token| token.as_ref().is_some_and(Self::is_cancelled));
        if is_cancelled { Err(Error::Cancelled) } else { Ok(()) }
    }
}
