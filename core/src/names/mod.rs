//! The names of topics and clients, the patterns over them, and the indexes of patterns.

mod list_follower;
mod name;
mod pattern;
mod pattern_index;
mod subject_list;
mod topics;

pub(crate) use self::list_follower::ListFollower;
pub use self::name::Name;
pub(crate) use self::name::{DEAD_LETTER_SUFFIX, split_tenant};
pub use self::pattern::Pattern;
pub(crate) use self::pattern_index::{PatternIndex, PrefixMap, update_entry};
pub use self::subject_list::SubjectList;
pub(crate) use self::subject_list::{ListEntry, hash_of};
pub use self::topics::Topics;
pub(crate) use self::topics::TopicsMap;
