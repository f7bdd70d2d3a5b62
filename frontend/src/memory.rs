//! Counts what one connection holds against its user's account.

use millrace_core::{Account, Accounts, ApiError, Caller, Charge, Resource};

/// What comes and goes is counted in steps of this size, rounded down. All shards share the accounts'
/// counters, and an ordinary publisher or reader then never touches them.
pub(crate) const STEP_BYTES: usize = 16 << 10;

#[derive(Default)]
pub(crate) struct ConnectionMemory {
    /// The memory of its feeds, or of a long response.
    pub(crate) held_bytes: usize,
    /// Its output that waits for the socket.
    pub(crate) unsent_bytes: usize,
    /// Most connections never need one.
    charge: Option<Box<Charge>>,
}

impl ConnectionMemory {
    /// The account of the connection's present user. Without one, the connection has its own.
    pub(crate) fn account(&mut self, caller: &Caller, accounts: &Accounts) -> &Account {
        self.charge(caller, accounts).account()
    }

    fn charge(&mut self, caller: &Caller, accounts: &Accounts) -> &mut Charge {
        // A caller that has failed to log in has an empty name.
        let user = caller.name().filter(|name| !name.as_str().is_empty());
        let old = self.charge.take_if(|charge| charge.account().user() != user);
        self.charge.get_or_insert_with(|| {
            Box::new(accounts.of(user).charge(Resource::Memory, old.map_or(0, |it| it.amount())))
        })
    }

    /// Brings the charge up to date. `input_bytes` are incomplete input and unanswered requests.
    pub(crate) fn update(&mut self, input_bytes: usize, caller: &Caller, accounts: &Accounts) {
        let steps = (input_bytes + self.unsent_bytes) / STEP_BYTES;
        let amount = (self.held_bytes + steps * STEP_BYTES) as u64;
        if amount != self.charge.as_ref().map_or(0, |charge| charge.amount()) {
            self.charge(caller, accounts).set(amount);
        }
    }

    /// False if the user is the one to slow down, since memory is short.
    pub(crate) fn has_room(&self) -> bool {
        self.charge.as_ref().is_none_or(|it| it.account().has_room(Resource::Memory, 0))
    }

    /// Like [`Self::has_room`], for a caller that refuses the connection otherwise.
    pub(crate) fn check(&self) -> Result<(), ApiError> {
        self.charge.as_ref().map_or(Ok(()), |it| it.account().check(Resource::Memory, 0))
    }

    /// Hands what is held over to a charge that outlives the connection's session.
    pub(crate) fn take_held(&mut self) -> Option<Charge> {
        let (bytes, charge) = (std::mem::take(&mut self.held_bytes) as u64, self.charge.as_mut()?);
        charge.set(charge.amount().saturating_sub(bytes));
        Some(charge.account().charge(Resource::Memory, bytes))
    }
}
