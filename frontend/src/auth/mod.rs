//! Finds out who a client is. What that client may then do is up to the core.
//!
//! The [`Authenticator`] is the one way to log in, for the shards and for the gateway. The users, keys
//! and rules that it goes by are behind the [`Policy`] trait, because reading them takes files and threads.

mod client_login;
mod credential;
mod http;
mod principal;
mod proxies;

use std::net::SocketAddr;
use std::sync::Arc;

use millrace_core::{ApiError, Caller, ErrorCode, EventRefs};

pub(crate) use self::client_login::ClientLogin;
pub use self::credential::{Credential, Digest, digest_of};
pub(crate) use self::http::{check_a2a_token, credential, operator};
pub use self::principal::{Grant, Principal, StoredIdentity, check_tenant, split_key};
pub use self::proxies::Proxies;
use crate::config::{Config, Port};

/// One thread's copy of the users, keys and rules in force. No call blocks.
pub trait Policy {
    /// Picks up the latest reload. Returns a version that changes with each.
    fn refresh(&mut self) -> u64;

    /// Finds the user whom a credential or a certificate belongs to.
    fn login(&self, attempt: &LoginAttempt<'_>) -> Result<Principal, LoginError>;

    /// The rights of a client that has sent `eventmesh.a2a.token`.
    fn a2a_caller(&self) -> Caller;

    /// The present rights of a user who logged in earlier, unless the user or the token is no longer valid.
    fn restore(&self, identity: &StoredIdentity, unix_ms: u64) -> Option<Caller>;

    /// Refuses events that must be signed and are not.
    fn check_signatures(&self, events: EventRefs<'_>) -> Result<(), ApiError>;
}

/// What a client presents to log in, and where and when.
pub struct LoginAttempt<'a> {
    /// The credential of the request.
    pub credential: Credential<&'a [u8]>,
    /// The connection's client certificate, in DER.
    pub certificate: Option<&'a [u8]>,
    /// The user whose process has connected, if that is known.
    pub uid: Option<u32>,
    /// The port that it arrived on.
    pub port: Port,
    /// The client's address.
    pub peer: SocketAddr,
    /// The time, against which a token's expiry is checked.
    pub unix_ms: u64,
}

/// Why an attempt did not log in.
pub enum LoginError {
    /// The attempt is refused.
    Refused(ApiError),
    /// The attempt may succeed after a check that is too slow for this thread, such as hashing a
    /// password or fetching a key. The error is for a caller that cannot wait.
    Pending(ApiError, PendingCheck),
}

/// Starts a slow check on another thread, or returns why it cannot.
pub type PendingCheck = Box<dyn FnOnce(CheckDone) -> Result<(), ApiError>>;

/// Is called, on any thread, when a [`PendingCheck`] ends. After `Ok`, the attempt is to be repeated.
pub type CheckDone = Box<dyn FnOnce(Result<(), ApiError>) + Send>;

impl LoginError {
    /// The error for a caller that cannot wait, or that has waited already.
    pub fn into_error(self) -> ApiError {
        let (Self::Refused(error) | Self::Pending(error, _)) = self;
        error
    }

    /// Like [`Self::into_error`], but also starts the check, so that a later attempt need not wait.
    pub(crate) fn check_in_background(self) -> ApiError {
        match self {
            Self::Refused(error) => error,
            Self::Pending(error, check) => {
                // The attempt is refused whether or not the check starts.
                let _ = check(Box::new(drop));
                error
            }
        }
    }
}

impl From<ApiError> for LoginError {
    fn from(error: ApiError) -> Self {
        Self::Refused(error)
    }
}

/// A successful login. Until it expires or the policy changes, a further request only has
/// its credential compared with this one's.
pub struct Login {
    principal: Principal,
    credential: Credential<Box<[u8]>>,
    policy_version: u64,
}

impl Login {
    /// Who has logged in.
    pub fn principal(&self) -> &Principal {
        &self.principal
    }

    pub(crate) fn credential(&self) -> &Credential<Box<[u8]>> {
        &self.credential
    }
}

/// Logs clients in, and checks what only the front end knows about a publish. Each thread has its own.
pub struct Authenticator {
    config: Arc<Config>,
    /// Absent on a broker without an access file, where every client may do anything.
    policy: Option<Box<dyn Policy>>,
    policy_version: u64,
}

impl Authenticator {
    /// Creates an authenticator. Without a policy, it lets every client in with all rights.
    pub fn new(config: Arc<Config>, mut policy: Option<Box<dyn Policy>>) -> Self {
        let policy_version = policy.as_mut().map_or(0, |policy| policy.refresh());
        Self { config, policy, policy_version }
    }

    /// Whether clients need a credential.
    pub fn has_policy(&self) -> bool {
        self.policy.is_some()
    }

    /// Picks up the latest reload of the policy, after which earlier logins are no longer current.
    pub fn refresh(&mut self) {
        if let Some(policy) = &mut self.policy {
            self.policy_version = policy.refresh();
        }
    }

    /// Checks a credential.
    pub fn login(&self, attempt: &LoginAttempt<'_>) -> Result<Login, LoginError> {
        let is_a2a_token =
            |token: &String| attempt.port == Port::A2a && attempt.credential.is_bearer_of(token);
        let principal = match &self.policy {
            None => Principal::new(Caller::default(), attempt.peer),
            Some(policy) if self.config.a2a_token.as_ref().is_some_and(is_a2a_token) => {
                Principal::new(policy.a2a_caller(), attempt.peer)
            }
            Some(policy) => policy.login(attempt)?,
        };
        let credential = attempt.credential.map(Box::from);
        Ok(Login { principal, credential, policy_version: self.policy_version })
    }

    /// Whether a login was made under the present policy, and has not expired.
    pub(crate) fn is_current(&self, login: &Login, unix_ms: u64) -> bool {
        login.policy_version == self.policy_version
            && login.principal.expires_at().is_none_or(|at| unix_ms < at)
    }

    /// Whether an earlier login still holds for this attempt, which then needs no check of its own.
    pub fn covers(&self, login: &Login, attempt: &LoginAttempt<'_>) -> bool {
        self.is_current(login, attempt.unix_ms)
            && login.principal.peer == attempt.peer
            && login.credential.equals(attempt.credential)
    }

    /// The present rights of a client that is no longer connected, if it still has any.
    pub fn restore(&self, identity: &StoredIdentity, unix_ms: u64) -> Option<Caller> {
        match &self.policy {
            Some(policy) => policy.restore(identity, unix_ms),
            None => Some(Caller::operator(
                identity.tenant.as_ref().map(|it| self.config.broker.tenant(it)),
            )),
        }
    }

    /// Refuses a publish for the address that it comes from, or for the signatures of its events.
    pub fn check_publish(&self, peer: SocketAddr, events: EventRefs<'_>) -> Result<(), ApiError> {
        let (allowed, address) = (&self.config.publish_allow_from, peer.ip().to_canonical());
        if !allowed.is_empty() && !allowed.iter().any(|block| block.contains(&address)) {
            let message = format!("{address} is not in millrace.publish.allow.from");
            return Err(ApiError::new(ErrorCode::AddressNotAllowed, message));
        }
        self.policy.as_ref().map_or(Ok(()), |policy| policy.check_signatures(events))
    }

    /// The proxies that are trusted to name their clients.
    pub fn proxies(&self) -> Proxies<'_> {
        Proxies(&self.config.trusted_proxies)
    }
}
