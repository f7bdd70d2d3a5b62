//! What a cluster needs of its meta store.

use std::time::Duration;

use anyhow::Result;

/// Counts the store's changes.
pub type Revision = i64;

/// Keeps keys alive for as long as it is renewed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lease(pub i64);

/// A key as it stands.
#[derive(Clone, Debug)]
pub struct Entry {
    /// Without the deployment's prefix.
    pub key: String,
    /// Empty in the news that the key was deleted.
    pub value: Vec<u8>,
    /// When it last came into being.
    pub created: Revision,
    /// When it was last written or deleted.
    pub modified: Revision,
}

/// A part of a commit.
#[derive(Clone, Debug)]
pub enum Change {
    /// With a lease, the key goes when that does.
    Put(String, Vec<u8>, Option<Lease>),
    /// Every key that starts like this.
    Delete(String),
}

/// A linearizable store of keys. Every call blocks, for a few seconds at most.
pub trait MetaStore: Send + Sync {
    /// Every key that starts with `prefix`, as of one revision.
    fn list(&self, prefix: &str) -> Result<(Vec<Entry>, Revision)>;

    /// Makes all changes at once, if each key in `fences` was created at that revision, where zero
    /// means that it is absent. After an error they may still be made, on the same condition.
    fn commit(&self, fences: &[(String, Revision)], changes: &[Change])
    -> Result<Option<Revision>>;

    /// Hands on the changes beyond `after`, in order, for about `time`. After an error some may be
    /// missing for good.
    fn watch(
        &self,
        prefix: &str,
        after: Revision,
        time: Duration,
        on: &mut dyn FnMut(Vec<Entry>),
    ) -> Result<()>;

    /// A lease that lasts at least `time` from now, and from each renewal.
    fn grant(&self, time: Duration) -> Result<Lease>;

    /// Returns false if it has run out.
    fn renew(&self, lease: Lease) -> Result<bool>;

    /// Ends a lease, and deletes its keys.
    fn revoke(&self, lease: Lease) -> Result<()>;
}
