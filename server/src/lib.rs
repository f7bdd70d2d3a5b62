//! A thread-per-core io_uring event broker.
