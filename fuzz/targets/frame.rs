//! Whatever a disk returns is a valid record or is refused: never a panic or a read out of bounds.

#![no_main]

use libfuzzer_sys::fuzz_target;

fuzz_target!(|input: &[u8]| {
    millrace_wal::fuzz_frame(input);
});
