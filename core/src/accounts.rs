//! What each user holds of the things that all users share: memory, topics and subscriptions.
//!
//! One rule shares each of them: a user may take more only while they hold less than a multiple of
//! what is still free. A user who is alone can have most of it. As it runs out, the heaviest user is
//! refused first, and there is always something left for a light one. Nobody has to be ranked, so a
//! check reads two counters.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use foldhash::HashMap;

use crate::{ApiError, ErrorCode, Name};

/// Something that all users share.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resource {
    /// Bytes of memory.
    Memory,
    /// Topics, counting the patterns of subscriptions.
    Topics,
    /// Subscriptions as clients made them.
    Subscriptions,
}

const RESOURCES: usize = 3;

impl Resource {
    /// A user may hold this many times what is free. Alone, that is 3/4 of the memory, and 9/10 of
    /// the topics or subscriptions.
    fn multiple(self) -> u64 {
        match self {
            Self::Memory => 3,
            Self::Topics | Self::Subscriptions => 9,
        }
    }
}

#[derive(Debug, Default)]
struct Total {
    limit: AtomicU64,
    used: AtomicU64,
    refusals: AtomicU64,
}

/// The limits of a broker, and the account of each user.
#[derive(Debug, Default)]
pub struct Accounts {
    totals: Arc<[Total; RESOURCES]>,
    /// The lock is not on the path of an event.
    users: Mutex<HashMap<Name, Account>>,
}

/// What one user holds. Without access rules there are no users, so each `clientId` and each
/// connection has an account of its own.
#[derive(Clone, Debug)]
pub struct Account(Arc<Usage>);

#[derive(Debug)]
struct Usage {
    user: Option<Name>,
    used: [AtomicU64; RESOURCES],
    totals: Arc<[Total; RESOURCES]>,
}

/// An amount of one resource that counts against an account until it is dropped.
#[derive(Debug)]
pub struct Charge {
    account: Account,
    resource: Resource,
    amount: u64,
}

impl Accounts {
    /// Sets the limit for future requests. Nothing that is held is taken away.
    pub fn set_limit(&self, resource: Resource, limit: u64) {
        self.totals[resource as usize].limit.store(limit, Relaxed);
    }

    /// How much there is for all users together.
    pub fn limit(&self, resource: Resource) -> u64 {
        self.totals[resource as usize].limit.load(Relaxed)
    }

    /// How much all users hold together.
    pub fn used(&self, resource: Resource) -> u64 {
        self.totals[resource as usize].used.load(Relaxed)
    }

    /// How many requests [`Account::check`] has refused.
    pub fn refusals(&self, resource: Resource) -> u64 {
        self.totals[resource as usize].refusals.load(Relaxed)
    }

    /// The account of a user, which is the same on every shard. Without a user, a new account.
    pub fn of(&self, user: Option<&Name>) -> Account {
        let new = || {
            let (user, totals) = (user.cloned(), Arc::clone(&self.totals));
            Account(Arc::new(Usage { user, used: Default::default(), totals }))
        };
        let Some(user) = user else { return new() };
        let mut users = self.users.lock().expect("nothing panics under the lock");
        if users.len() == users.capacity() && !users.contains_key(user) {
            users.retain(|_, account| Arc::strong_count(&account.0) > 1);
        }
        users.entry(user.clone()).or_insert_with(new).clone()
    }
}

impl Account {
    /// The user, if the broker has access rules.
    pub fn user(&self) -> Option<&Name> {
        self.0.user.as_ref()
    }

    /// How much the account holds.
    pub fn used(&self, resource: Resource) -> u64 {
        self.0.used[resource as usize].load(Relaxed)
    }

    /// Whether the account may take `more`. Shards that ask at the same instant may all be told yes.
    pub fn has_room(&self, resource: Resource, more: u64) -> bool {
        let Total { limit, used, .. } = &self.0.totals[resource as usize];
        let Some(free) = limit.load(Relaxed).checked_sub(used.load(Relaxed) + more) else {
            return false;
        };
        self.used(resource) <= resource.multiple().saturating_mul(free)
    }

    /// Whether the account may take `more` memory for something that it can do without. That leaves a
    /// quarter of the memory for all else.
    pub(crate) fn has_spare_memory(&self, more: u64) -> bool {
        let limit = self.0.totals[Resource::Memory as usize].limit.load(Relaxed);
        self.has_room(Resource::Memory, more + limit / 4)
    }

    /// Refuses a request that would take `more` than there is room for, and counts that.
    pub fn check(&self, resource: Resource, more: u64) -> Result<(), ApiError> {
        if self.has_room(resource, more) {
            return Ok(());
        }
        let total = &self.0.totals[resource as usize];
        total.refusals.fetch_add(1, Relaxed);
        let (code, what, setting) = match resource {
            Resource::Memory => (ErrorCode::MemoryLimit, "bytes", "memory.max"),
            Resource::Topics => (ErrorCode::TopicLimit, "topics", "topics.max"),
            Resource::Subscriptions => {
                (ErrorCode::LimitReached, "subscriptions", "subscriptions.max")
            }
        };
        let (used, limit) = (total.used.load(Relaxed), total.limit.load(Relaxed));
        let mut message =
            format!("clients hold {used} of the {limit} {what} that millrace.{setting} gives them");
        if let (Some(user), own @ 1..) = (self.user(), self.used(resource)) {
            message += &format!("; user {user:?} holds {own}, and the rest is kept for the others");
        }
        Err(ApiError::new(code, message))
    }

    /// Counts an amount against the account, whether or not there is room for it.
    pub fn charge(&self, resource: Resource, amount: u64) -> Charge {
        let mut charge = Charge { account: self.clone(), resource, amount: 0 };
        charge.set(amount);
        charge
    }
}

impl Charge {
    /// The account that pays.
    pub fn account(&self) -> &Account {
        &self.account
    }

    /// How much is charged.
    pub fn amount(&self) -> u64 {
        self.amount
    }

    /// Changes the amount. All shards share the counters, so a caller on the path of an event rounds
    /// the amount, and it then seldom changes.
    pub fn set(&mut self, amount: u64) {
        if amount != self.amount {
            let change = amount.wrapping_sub(std::mem::replace(&mut self.amount, amount));
            let (usage, index) = (&self.account.0, self.resource as usize);
            usage.used[index].fetch_add(change, Relaxed);
            usage.totals[index].used.fetch_add(change, Relaxed);
        }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.set(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Takes one at a time, until the account is refused.
    fn fill(account: &Account, resource: Resource) -> Charge {
        let mut charge = account.charge(resource, 0);
        while account.has_room(resource, 1) {
            charge.set(charge.amount() + 1);
        }
        charge
    }

    #[test]
    fn the_heaviest_user_is_refused_while_the_others_still_have_room() {
        let accounts = Accounts::default();
        accounts.set_limit(Resource::Memory, 1000);
        let user = |name| accounts.of(Some(&Name::from_key(name)));
        let heavy = fill(&user("heavy"), Resource::Memory);
        assert_eq!(heavy.amount(), 750);
        let error = user("heavy").check(Resource::Memory, 1).unwrap_err();
        assert!(error.to_string().contains("user \"heavy\" holds 750"), "{error}");
        assert_eq!(fill(&user("light"), Resource::Memory).amount(), 187);
        drop(heavy);
        assert_eq!((accounts.used(Resource::Memory), accounts.refusals(Resource::Memory)), (0, 1));
    }

    #[test]
    fn accounts_without_a_user_can_take_the_whole_limit_together() {
        let accounts = Accounts::default();
        accounts.set_limit(Resource::Topics, 100);
        let admitted = |_| Some(accounts.of(None)).filter(|it| it.has_room(Resource::Topics, 1));
        let topics = (0..200).filter_map(admitted).map(|it| it.charge(Resource::Topics, 1));
        assert_eq!(Vec::from_iter(topics).len(), 100);
    }
}
