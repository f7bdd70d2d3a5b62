//! What each user has in one table, so that nobody can take all of it.

use std::cell::RefCell;
use std::collections::HashMap;

use millrace_frontend::split_key;

/// Whether a user who holds `own` of something, of which `free` is left, may take more. A user who is
/// alone gets 95%, and there is always something left for a lighter one.
pub fn has_share(own: usize, free: usize) -> bool {
    own < free.saturating_mul(19)
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Usage {
    pub(super) rows: usize,
    pub(super) bytes: usize,
}

pub(super) struct Shares<T> {
    owner_of: fn(&T) -> Option<&str>,
    /// By tenant and user.
    users: RefCell<HashMap<(String, String), Usage>>,
}

impl<T> Shares<T> {
    pub(super) fn new(owner_of: fn(&T) -> Option<&str>) -> Self {
        Self { owner_of, users: RefCell::default() }
    }

    fn user(&self, key: &str, row: &T) -> Option<(String, String)> {
        Some((split_key(key).0.to_owned(), (self.owner_of)(row)?.to_owned()))
    }

    /// What the owner of a row has, if it has an owner who has anything.
    pub(super) fn of(&self, key: &str, row: &T) -> Option<Usage> {
        self.users.borrow().get(&self.user(key, row)?).copied()
    }

    pub(super) fn add(&self, key: &str, row: &T, bytes: usize) {
        if let Some(user) = self.user(key, row) {
            let mut users = self.users.borrow_mut();
            let usage = users.entry(user).or_default();
            (usage.rows, usage.bytes) = (usage.rows + 1, usage.bytes + bytes);
        }
    }

    pub(super) fn remove(&self, key: &str, row: &T, bytes: usize) {
        let (Some(user), mut users) = (self.user(key, row), self.users.borrow_mut()) else {
            return;
        };
        let usage = users.get_mut(&user).expect("the row was added");
        (usage.rows, usage.bytes) = (usage.rows - 1, usage.bytes - bytes);
        if usage.rows == 0 {
            users.remove(&user);
        }
    }

    pub(super) fn clear(&self) {
        self.users.take();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_user_who_takes_all_they_may_leaves_room_for_their_namesake_in_another_tenant() {
        let (shares, mut free) = (Shares::<&str>::new(|owner| Some(owner)), 1000);
        let mut fill = |key| {
            let before = free;
            while has_share(shares.of(key, &"ann").unwrap_or_default().rows, free) {
                shares.add(key, &"ann", 10);
                free -= 1;
            }
            before - free
        };
        assert_eq!([fill("a/row"), fill("b/row")], [950, 48]);
        (0..48).for_each(|_| shares.remove("b/row", &"ann", 10));
        assert_eq!(shares.of("b/row", &"ann"), None);
        assert_eq!(shares.of("a/row", &"ann"), Some(Usage { rows: 950, bytes: 9500 }));
    }
}
