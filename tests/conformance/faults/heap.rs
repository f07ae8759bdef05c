//! The suite's allocator, which can count allocations, fail one, and put guard pages after the CPU runtime's.

use std::{
    alloc::{GlobalAlloc, Layout, System},
    ptr::null_mut,
    sync::atomic::{AtomicBool, AtomicIsize, Ordering::Relaxed},
};

/// Only the CPU runtime requests zeroed memory with this alignment.
const DEVICE_ALIGNMENT: usize = 64;

/// The size of a guard region, and a multiple of every page size.
const GUARD_BYTES: usize = 1 << 20;

static IS_COUNTING: AtomicBool = AtomicBool::new(false);
static LIVE_COUNT: AtomicIsize = AtomicIsize::new(0);
static FAILURE_COUNTDOWN: AtomicIsize = AtomicIsize::new(-1);
static HAS_GUARD_PAGES: AtomicBool = AtomicBool::new(false);

/// The increase in live allocations during `work`.
pub fn count_leaked_allocations(work: impl FnOnce()) -> isize {
    IS_COUNTING.store(true, Relaxed);
    work();
    IS_COUNTING.store(false, Relaxed);
    LIVE_COUNT.swap(0, Relaxed)
}

/// The result of `work` when the CPU runtime's allocation number `index` fails, or `None` if it makes fewer.
pub fn run_with_failed_allocation<T>(index: isize, work: impl FnOnce() -> T) -> Option<T> {
    FAILURE_COUNTDOWN.store(index, Relaxed);
    let result = work();
    (FAILURE_COUNTDOWN.swap(-1, Relaxed) < 0).then_some(result)
}

/// Makes an access past the end of a CPU buffer, rounded up to [`DEVICE_ALIGNMENT`], a segmentation fault. Call it
/// before any allocation with that alignment.
pub fn enable_guard_pages() {
    HAS_GUARD_PAGES.store(true, Relaxed);
}

fn record_change(change: isize) {
    if IS_COUNTING.load(Relaxed) {
        LIVE_COUNT.fetch_add(change, Relaxed);
    }
}

/// For a guarded allocation, its offset in its mapping and the accessible length of that mapping.
fn get_guarded_extent(layout: Layout) -> Option<(usize, usize)> {
    let len = layout.size().next_multiple_of(GUARD_BYTES);
    let is_guarded = layout.align() == DEVICE_ALIGNMENT && HAS_GUARD_PAGES.load(Relaxed);
    is_guarded.then(|| (len - layout.pad_to_align().size(), len))
}

unsafe fn allocate_guarded((offset, len): (usize, usize)) -> *mut u8 {
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
    // SAFETY: the mapping is new, and `offset` and `len` are within it.
    unsafe {
        let mapping = libc::mmap(null_mut(), len + GUARD_BYTES, libc::PROT_NONE, flags, -1, 0);
        if mapping == libc::MAP_FAILED {
            return null_mut();
        }
        if libc::mprotect(mapping, len, libc::PROT_READ | libc::PROT_WRITE) != 0 {
            libc::munmap(mapping, len + GUARD_BYTES);
            return null_mut();
        }
        mapping.cast::<u8>().add(offset)
    }
}

struct TestAllocator;

#[global_allocator]
static ALLOCATOR: TestAllocator = TestAllocator;

// SAFETY: a layout always selects the same one of the system allocator and an anonymous mapping, which is zeroed.
#[allow(unsafe_op_in_unsafe_fn)]
unsafe impl GlobalAlloc for TestAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        record_change(1);
        get_guarded_extent(layout).map_or_else(|| System.alloc(layout), |extent| allocate_guarded(extent))
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        if layout.align() == DEVICE_ALIGNMENT && FAILURE_COUNTDOWN.fetch_sub(1, Relaxed) == 0 {
            return null_mut();
        }
        record_change(1);
        get_guarded_extent(layout).map_or_else(|| System.alloc_zeroed(layout), |extent| allocate_guarded(extent))
    }

    unsafe fn realloc(&self, address: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        if get_guarded_extent(layout).is_none() {
            return System.realloc(address, layout, size);
        }
        let target = self.alloc(Layout::from_size_align_unchecked(size, layout.align()));
        if !target.is_null() {
            target.copy_from_nonoverlapping(address, layout.size().min(size));
            self.dealloc(address, layout);
        }
        target
    }

    unsafe fn dealloc(&self, address: *mut u8, layout: Layout) {
        record_change(-1);
        match get_guarded_extent(layout) {
            Some((offset, len)) => _ = libc::munmap(address.sub(offset).cast(), len + GUARD_BYTES),
            None => System.dealloc(address, layout),
        }
    }
}
