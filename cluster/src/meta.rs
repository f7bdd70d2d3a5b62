//! What a cluster needs of its meta store.

use std::time::Duration;

use anyhow::Result;

/// A version of the whole store. Each change increases it.
pub type Revision = i64;

/// A lease id. The keys that are tied to a lease exist for as long as it is kept alive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lease(pub i64);

/// A key and its value.
#[derive(Clone, Debug)]
pub struct Entry {
    /// The key, without the deployment's prefix.
    pub key: String,
    /// The value. It is empty in a watch event for a deleted key.
    pub value: Vec<u8>,
    /// The revision at which the key was last created.
    pub create_revision: Revision,
    /// The revision at which the key was last written or deleted.
    pub mod_revision: Revision,
}

/// One operation of a transaction.
#[derive(Clone, Debug)]
pub enum Change {
    /// Writes a key. With a lease, the key is deleted when the lease ends.
    Put(String, Vec<u8>, Option<Lease>),
    /// Deletes every key with this prefix.
    Delete(String),
}

/// A linearizable key-value store. Every call blocks, for a few seconds at most.
pub trait MetaStore: Send + Sync {
    /// Lists every key that starts with `prefix`, as of one revision.
    fn list(&self, prefix: &str) -> Result<(Vec<Entry>, Revision)>;

    /// Applies all changes atomically, if each key in `fences` has that create revision, where zero
    /// means that the key does not exist. Returns `None` if one differs. After an error the changes
    /// may still be applied, on the same condition.
    fn commit(&self, fences: &[(String, Revision)], changes: &[Change])
    -> Result<Option<Revision>>;

    /// Passes the changes after the revision `after` to `on_changes`, in order, for about
    /// `timeout`. After an error, some changes may never be passed.
    fn watch(
        &self,
        prefix: &str,
        after: Revision,
        timeout: Duration,
        on_changes: &mut dyn FnMut(Vec<Entry>),
    ) -> Result<()>;

    /// Grants a lease that lasts at least `ttl` from now, and from each keepalive.
    fn grant(&self, ttl: Duration) -> Result<Lease>;

    /// Restarts a lease's TTL. Returns false if the lease has expired.
    fn keepalive(&self, lease: Lease) -> Result<bool>;

    /// Ends a lease, and deletes its keys.
    fn revoke(&self, lease: Lease) -> Result<()>;
}
