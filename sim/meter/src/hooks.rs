//! The two places where the compiled program calls the meter.

#![expect(unsafe_code, reason = "an allocator and a symbol for the linker need it")]

use std::alloc::{GlobalAlloc, Layout, System};

use crate::{ALLOCATOR_CALLS, BLOCKS, BYTES, HEAP_BYTES, PEAK_HEAP_BYTES};

/// LLVM's coverage pass calls this in each basic block.
// SAFETY: no sanitizer's runtime is linked, so nothing else has this name.
#[unsafe(no_mangle)]
extern "C" fn __sanitizer_cov_trace_pc() {
    BLOCKS.with(|blocks| blocks.add(1));
}

struct CountingAllocator;

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

// SAFETY: `System` does all the work. The counters have no destructors, so they can be used for as
// long as their thread runs, and counting does not unwind.
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(0, layout.size());
        // SAFETY: the caller keeps the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, new_size: usize) -> *mut u8 {
        count(layout.size(), new_size);
        // SAFETY: the caller keeps the same contract, and the block came from `System`.
        unsafe { System.realloc(block, layout, new_size) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        count(layout.size(), 0);
        // SAFETY: the caller keeps the same contract, and the block came from `System`.
        unsafe { System.dealloc(block, layout) }
    }
}

fn count(freed: usize, allocated: usize) {
    HEAP_BYTES.set(HEAP_BYTES.get() + allocated as i64 - freed as i64);
    PEAK_HEAP_BYTES.set(PEAK_HEAP_BYTES.get().max(HEAP_BYTES.get()));
    ALLOCATOR_CALLS.with(|calls| calls.add(1));
    // A block that shrinks stays where it is.
    if allocated > freed {
        BYTES.with(|bytes| bytes.add(allocated as u64));
    }
}
