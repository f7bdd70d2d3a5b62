//! The names of topics and clients, the patterns over them, and the indexes of patterns.

mod name;
mod pattern;
mod pattern_index;
mod topics;

pub use self::name::Name;
pub(crate) use self::name::{DEAD_LETTER_SUFFIX, split_tenant};
pub use self::pattern::Pattern;
pub(crate) use self::pattern_index::{PatternIndex, PrefixMap, update_entry};
pub use self::topics::Topics;
pub(crate) use self::topics::TopicsMap;
