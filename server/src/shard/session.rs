//! Whose a connection is. A credential is judged when it is first shown, and again when the rules
//! change or it expires; the requests in between only compare bytes.

use std::sync::Arc;
use std::task::{Poll, ready};

use millrace_bridges::eventmesh::{Grant, Signal, Visitor};
use millrace_bridges::web::Proxies;
use millrace_core::{Admission, Caller};
use millrace_io::{Net, SocketId};
use millrace_proto_http::Head;

use super::connection::{Attachment, Connection, Connections, Protocol};
use super::input::Input;
use super::wiring::Mail;
use crate::access::{self, Circumstances, Credential, Hitch, Login};
use crate::api::{self, Failure, Port, Target};

/// How long before its token ends a client on `/ws` is told.
const WARNING_MS: u64 = 60_000;

pub(super) struct Session {
    credential: Credential<Box<[u8]>>,
    /// Has no rights unless the standing is good.
    caller: Caller,
    grant: Option<Arc<Grant>>,
    standing: Standing,
    admission: Option<Admission>,
}

enum Standing {
    Good {
        edition: u64,
        expires_at: Option<u64>,
        is_warned: bool,
    },
    /// Its request waits until the password has been checked, or the keys have been read again.
    Verifying,
    /// The password was wrong, and its request has yet to hear it.
    Disproved,
    /// The next request is judged afresh.
    Open,
}

impl Connection {
    /// Only a connection that never needed a credential has no session.
    pub(super) fn caller(&self) -> Caller {
        self.session.as_ref().map(|session| session.caller.clone()).unwrap_or_default()
    }

    pub(super) fn visitor(&self) -> Visitor {
        let grant = self.session.as_ref().and_then(|session| session.grant.clone());
        Visitor { caller: self.caller(), grant, peer: self.peer }
    }

    fn session(&mut self) -> &mut Session {
        self.session.get_or_insert_with(|| {
            let caller = Caller::default().stripped();
            Box::new(Session {
                credential: Credential::Absent,
                caller,
                grant: None,
                standing: Standing::Open,
                admission: None,
            })
        })
    }

    fn attachments(&self) -> Vec<Attachment> {
        let multiplexed = match &self.protocol {
            Protocol::WebSocket(websocket) => websocket.attachments(),
            _ => Vec::new(),
        };
        multiplexed.into_iter().chain(self.attachment).collect()
    }
}

impl Session {
    fn is_current(&self, current_edition: u64, unix_ms: u64) -> bool {
        let Standing::Good { edition, expires_at, .. } = self.standing else { return false };
        edition == current_edition && expires_at.is_none_or(|at| unix_ms < at)
    }

    fn accept(&mut self, Login { caller, expires_at, grant }: Login, edition: u64) {
        self.grant = grant;
        let is_warned = match self.standing {
            Standing::Good { is_warned, expires_at: before, .. } => {
                is_warned && before == expires_at
            }
            _ => false,
        };
        (self.caller, self.standing) = (caller, Standing::Good { edition, expires_at, is_warned });
    }
}

impl Connections {
    fn login(
        &self,
        net: &mut Net,
        id: SocketId,
        credential: Credential<&[u8]>,
    ) -> Result<Login, Hitch> {
        let (site, policy) =
            (&self.site, self.guards.policy.as_ref().expect("only a policy has logins"));
        let is_gateway = self.peek(id).is_some_and(|connection| connection.port == Port::A2a);
        if is_gateway
            && site.settings.mesh.a2a_token.as_ref().is_some_and(|it| credential.bears(it))
        {
            return Ok(policy.login_to_gateway(&site.broker));
        }
        let (certificate, unix_ms) = (net.peer_certificate(id), self.unix_ms);
        policy.login(
            credential,
            &Circumstances {
                broker: &site.broker,
                passwords: &site.passwords,
                key_set: self.guards.key_set.as_deref(),
                certificate,
                unix_ms,
            },
        )
    }

    /// A proxy sends the requests of many clients over one connection. Those of another client wait
    /// until the earlier ones are answered, so that each is audited with its own address.
    fn find_client(&mut self, id: SocketId, head: &Head<'_>) -> Poll<()> {
        let Some(proxy) = self.connection(id).proxy else { return Poll::Ready(()) };
        let values = head.headers().filter(|(name, _)| name.eq_ignore_ascii_case(Proxies::HEADER));
        let client =
            Proxies(&self.site.settings.trusted_proxies).client(proxy, values.map(|it| it.1));
        let connection = self.connection(id);
        if client != connection.peer {
            if connection.has_requests() {
                return Poll::Pending;
            }
            connection.peer = client;
            // The same credential from another address is a new login.
            if let Some(session) = &mut connection.session
                && matches!(session.standing, Standing::Good { .. })
            {
                session.standing = Standing::Open;
            }
        }
        Poll::Ready(())
    }

    /// The gate's verdict on a request. While it is pending, the connection waits for [`Mail::Verified`]
    /// or for an answer.
    pub(super) fn authenticate(
        &mut self,
        net: &mut Net,
        id: SocketId,
        target: Target<'_>,
    ) -> Poll<Result<(), Failure>> {
        let Target { port, head, .. } = target;
        ready!(self.find_client(id, head));
        if (port == Port::Traffic && self.guards.policy.is_none()) || !target.needs_credential() {
            return Poll::Ready(Ok(()));
        }
        if port == Port::Admin {
            return Poll::Ready(
                api::operator(&self.site, target)
                    .map(|caller| self.connection(id).session().caller = caller),
            );
        }
        if self.guards.policy.is_none() {
            return Poll::Ready(api::check_gateway_token(&self.site, head));
        }
        let (credential, edition, unix_ms) =
            (api::credential(head), self.guards.edition, self.unix_ms);
        let session = self.connection(id).session();
        let outcome = match session.standing {
            Standing::Verifying => return Poll::Pending,
            Standing::Disproved => Err(access::wrong_credential().into()),
            _ if session.is_current(edition, unix_ms) && session.credential.is(credential) => {
                return Poll::Ready(Ok(()));
            }
            _ => self.login(net, id, credential),
        };
        let session = self.connection(id).session();
        (session.caller, session.standing, session.admission) =
            (Caller::default().stripped(), Standing::Open, None);
        let login = match outcome {
            Ok(login) => login,
            Err(Hitch::Refused(failure)) => return Poll::Ready(Err(failure)),
            Err(Hitch::UnknownKey(failure)) => {
                let post = self.postbox.clone();
                if self.site.guards.key_demand.ask(move || post(Mail::Verified(id, true))).is_err()
                {
                    return Poll::Ready(Err(failure));
                }
                self.connection(id).session().standing = Standing::Verifying;
                return Poll::Pending;
            }
            Err(Hitch::Unverified(challenge)) => {
                let post = self.postbox.clone();
                if !self
                    .site
                    .passwords
                    .verify(challenge, move |is_right| post(Mail::Verified(id, is_right)))
                {
                    return Poll::Ready(Err(Failure::overloaded(
                        "too many passwords wait to be checked",
                    )));
                }
                self.connection(id).session().standing = Standing::Verifying;
                return Poll::Pending;
            }
        };
        session.caller = login.caller.stripped();
        session.admission = login.caller.tenant().map(|tenant| tenant.connect()).transpose()?;
        session.credential = credential.map(Box::from);
        session.accept(login, edition);
        self.witness_login(id);
        Poll::Ready(Ok(()))
    }
}

impl Input<'_> {
    pub(super) fn on_verified(&mut self, id: SocketId, is_right: bool) {
        // The keys that it waited for may have come since the turn began.
        self.connections.site.guards.refresh(&mut self.connections.guards);
        if let Some(connection) = self.connections.get(id) {
            connection.session().standing =
                if is_right { Standing::Open } else { Standing::Disproved };
            self.resume(id);
        }
    }

    /// Judges an open connection again if the rules have changed or its token has ended.
    pub(super) fn review(&mut self, id: SocketId) {
        let (edition, unix_ms) = (self.connections.guards.edition, self.connections.unix_ms);
        let is_multiplexed = self.connections.multiplexed(id).is_some();
        let Some(session) = self.connections.get(id).and_then(|it| it.session.as_mut()) else {
            return;
        };
        let is_current = session.is_current(edition, unix_ms);
        let Standing::Good { expires_at, is_warned, .. } = &mut session.standing else { return };
        if is_current {
            let left_ms = expires_at
                .map(|at| at - unix_ms)
                .filter(|left| *left <= WARNING_MS && is_multiplexed);
            if let Some(left_ms) = left_ms.filter(|_| !std::mem::replace(is_warned, true)) {
                self.net.write(id, |out| api::write_expiring(out, left_ms));
                self.net.hurry(id);
            }
            return;
        }
        let credential = session.credential.clone();
        if let Err(failure) = self.renew(id, credential).map_err(Hitch::into_failure) {
            let connection = self.connections.connection(id);
            let (is_http, session) =
                (matches!(connection.protocol, Protocol::Http(_)), connection.session());
            (session.caller, session.standing) = (session.caller.stripped(), Standing::Open);
            if is_http {
                self.review_attachments(id);
            } else {
                self.connections.witness_refusal(id, &failure);
                self.fail(id, failure);
            }
        }
    }

    /// Puts another token in place of the connection's credential.
    pub(super) fn swap_token(&mut self, id: SocketId, token: &str) -> Result<(), Failure> {
        if self.connections.guards.policy.is_none() {
            return Ok(());
        }
        let outcome =
            self.renew(id, Credential::Header(format!("Bearer {token}").into_bytes().into()));
        if let Err(Hitch::UnknownKey(_)) = outcome {
            // A socket's messages do not wait, but its next attempt will find the key.
            self.connections.site.guards.key_demand.ask(|| {}).ok();
        }
        outcome.map_err(Hitch::into_failure)
    }

    /// What a connection has open is its user's, so a credential of another user cannot take it over.
    fn renew(&mut self, id: SocketId, credential: Credential<Box<[u8]>>) -> Result<(), Hitch> {
        let login = self.connections.login(self.net, id, credential.map(|bytes| bytes))?;
        let edition = self.connections.guards.edition;
        let session = self.connections.connection(id).session();
        if login.caller.name() != session.caller.name() {
            return Err(Failure::new(
                403,
                "forbidden",
                "the credential is not that of the connection's user and tenant",
            )
            .into());
        }
        let has_changed = login.caller != session.caller;
        session.credential = credential;
        session.accept(login, edition);
        if has_changed {
            self.review_attachments(id);
        }
        Ok(())
    }

    fn review_attachments(&mut self, id: SocketId) {
        let connection = self.connections.connection(id);
        let caller = connection.caller();
        for attachment in connection.attachments() {
            match attachment {
                Attachment::Consumer(consumer) => self.core.review_consumer(consumer, &caller),
                Attachment::Feed(feed) => self.core.review_feed(feed, &caller),
                Attachment::LitePoll(poll) => self.core.review_lite_poll(poll, &caller),
                Attachment::Visit { .. } => {
                    self.connections.signal(id, Signal::Rights(caller.clone()))
                }
            }
        }
    }
}
