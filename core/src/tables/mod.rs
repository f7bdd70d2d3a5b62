//! Tables that grow and shrink in bounded steps.
//!
//! A `Vec` or a `HashMap` copies all that it holds when it grows, which takes many milliseconds for
//! millions of items. These never move more than a few kilobytes at a time. Together, a
//! [`ChunkedSlab`] and a [`HashIndex`] make a hash map whose items have small, stable ids.

mod chunked_index_map;
mod chunked_map;
mod chunked_slab;
mod chunked_vec;
mod hash_index;

pub(crate) use self::chunked_index_map::ChunkedIndexMap;
pub(crate) use self::chunked_map::ChunkedMap;
pub(crate) use self::chunked_slab::ChunkedSlab;
pub(crate) use self::chunked_vec::ChunkedVec;
pub(crate) use self::hash_index::HashIndex;
