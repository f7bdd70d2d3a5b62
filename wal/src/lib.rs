//! Millrace's log: segments, frames, index, recovery and retention.
