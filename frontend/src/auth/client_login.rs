//! Whose a connection is. A credential is checked when it is first sent, and again when it expires or
//! the policy changes. The requests in between only compare bytes.

use std::mem;
use std::net::SocketAddr;
use std::task::Poll;

use millrace_core::{ApiError, Caller, ConnectionPermit};

use super::{Authenticator, CheckDone, Login, LoginAttempt, LoginError, Principal, Proxies};

pub(crate) struct ClientLogin {
    /// Behind a trusted proxy, its address is that of the latest request's client. Once a credential
    /// has been asked for, it has no rights unless the connection is logged in.
    principal: Principal,
    /// The other end of the socket, if that is a trusted proxy. The box keeps other connections small.
    proxy: Option<Box<SocketAddr>>,
    state: State,
    /// Counts the connection against its tenant's quota.
    permit: Option<ConnectionPermit>,
}

enum State {
    LoggedOut,
    /// A request waits while its password is hashed, or the keys are fetched again.
    Checking,
    /// That check has failed, and the request has not been resumed yet.
    Failed(Box<ApiError>),
    LoggedIn(Box<Login>),
}

impl ClientLogin {
    pub(crate) fn new(peer: SocketAddr, proxies: Proxies<'_>) -> Self {
        let principal = Principal::new(Caller::default(), peer);
        let proxy = proxies.include(peer).then(|| Box::new(peer));
        Self { principal, proxy, state: State::LoggedOut, permit: None }
    }

    pub(crate) fn principal(&self) -> &Principal {
        &self.principal
    }

    pub(crate) fn proxy(&self) -> Option<SocketAddr> {
        self.proxy.as_deref().copied()
    }

    pub(crate) fn current(&self) -> Option<&Login> {
        if let State::LoggedIn(login) = &self.state { Some(login) } else { None }
    }

    /// Sets the client that a proxy has named. The same credential from another address is a new login.
    pub(crate) fn set_peer(&mut self, peer: SocketAddr) {
        self.principal.peer = peer;
        if self.current().is_some() {
            self.state = State::LoggedOut;
        }
    }

    /// Sets the caller on the admin port, which is checked anew with each request.
    pub(crate) fn set_operator(&mut self, caller: Caller) {
        self.principal.caller = caller;
    }

    /// Returns whether this is a new login. If it is pending, a check has been started with what
    /// `when_checked` returned, and its result is due in [`Self::on_checked`].
    pub(crate) fn authenticate(
        &mut self,
        authenticator: &Authenticator,
        attempt: &LoginAttempt<'_>,
        when_checked: impl FnOnce() -> CheckDone,
    ) -> Poll<Result<bool, ApiError>> {
        match &self.state {
            State::Checking => return Poll::Pending,
            State::LoggedIn(login) if authenticator.covers(login, attempt) => {
                return Poll::Ready(Ok(false));
            }
            _ => {}
        }
        (self.principal.caller, self.permit) = (Caller::default().without_rights(), None);
        let result = match mem::replace(&mut self.state, State::LoggedOut) {
            State::Failed(error) => Err(LoginError::Refused(*error)),
            _ => authenticator.login(attempt),
        };
        let login = match result {
            Ok(login) => login,
            Err(LoginError::Refused(error)) => return Poll::Ready(Err(error)),
            Err(LoginError::Pending(_, check)) => {
                check(when_checked())?;
                self.state = State::Checking;
                return Poll::Pending;
            }
        };
        // If the tenant is at its quota, the audit line names the user.
        self.principal.caller = login.principal.caller.without_rights();
        self.permit = login.principal.caller.tenant().map(|tenant| tenant.connect()).transpose()?;
        self.log_in(login);
        Poll::Ready(Ok(true))
    }

    pub(crate) fn on_checked(&mut self, result: Result<(), ApiError>) {
        self.state = match result {
            Ok(()) => State::LoggedOut,
            Err(error) => State::Failed(Box::new(error)),
        };
    }

    /// Replaces the login, and returns whether the rights have changed. What a connection has open is
    /// its user's, so another user's credential cannot take it over.
    pub(crate) fn renew(
        &mut self,
        authenticator: &Authenticator,
        attempt: &LoginAttempt<'_>,
    ) -> Result<bool, LoginError> {
        let login = authenticator.login(attempt)?;
        if login.principal.caller.name() != self.principal.caller.name() {
            let message = "the credential is not that of the connection's user and tenant";
            return Err(ApiError::forbidden(message).into());
        }
        let has_changed = login.principal.caller != self.principal.caller;
        self.log_in(login);
        Ok(has_changed)
    }

    /// Takes the rights away, and keeps the user's name for the audit.
    pub(crate) fn log_out(&mut self) {
        (self.principal.caller, self.state) =
            (self.principal.caller.without_rights(), State::LoggedOut);
    }

    fn log_in(&mut self, login: Login) {
        self.principal = login.principal.clone();
        self.state = State::LoggedIn(Box::new(login));
    }
}
