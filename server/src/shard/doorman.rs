//! The gate and the audit for the bridge: the same rules and lines as a shard has.

use std::cell::{Ref, RefCell};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::SystemTime;

use millrace_bridges::eventmesh::{Badge, Failure, Gate, Proof, Visitor};
use millrace_bridges::web::Proxies;
use millrace_core::{Caller, Delivery, EventBuf, Request};
use rustls::ServerConfig;
use serde_json::json;

use crate::access::{Circumstances, Credential, Hitch, Login};
use crate::api::Site;
use crate::audit::Trail;
use crate::guards::Guards;

pub(crate) struct Doorman {
    site: Arc<Site>,
    guards: RefCell<Guards>,
}

fn unix_ms() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64
}

fn judge(site: &Site, proof: &Proof) -> Result<Visitor, Hitch> {
    let (Site { broker, passwords, audit, .. }, peer) = (site, proof.peer);
    let Guards { policy: Some(policy), key_set, .. } = site.guards.get() else {
        return Ok(Visitor { caller: Caller::default(), grant: None, peer });
    };
    let credential = proof.authorization.as_deref().map_or(Credential::Absent, Credential::Header);
    let given = Circumstances {
        broker,
        passwords,
        key_set: key_set.as_deref(),
        certificate: proof.certificate.as_deref(),
        unix_ms: unix_ms(),
    };
    let Login { caller, grant, .. } = policy.login(credential, &given)?;
    audit.write_about((Trail::Access, "login", json!({})), &caller, Some(peer));
    Ok(Visitor { caller, grant, peer })
}

fn refusal(hitch: Hitch) -> Failure {
    hitch.into_failure().into()
}

impl Doorman {
    pub(crate) fn new(site: Arc<Site>) -> Self {
        Self { guards: RefCell::new(site.guards.get()), site }
    }

    fn guards(&self) -> Ref<'_, Guards> {
        self.site.guards.refresh(&mut self.guards.borrow_mut());
        self.guards.borrow()
    }
}

impl Gate for Doorman {
    fn login(&self, proof: Proof, verdict: Box<dyn FnOnce(Result<Visitor, Failure>) + Send>) {
        match judge(&self.site, &proof) {
            Err(Hitch::Unverified(challenge)) => {
                let site = Arc::clone(&self.site);
                // A right password is known by then. If too many wait, the verdict is dropped.
                self.site
                    .passwords
                    .verify(challenge, move |_| verdict(judge(&site, &proof).map_err(refusal)));
            }
            Err(Hitch::UnknownKey(_)) => {
                let site = Arc::clone(&self.site);
                let judge_again = move || verdict(judge(&site, &proof).map_err(refusal));
                self.site.guards.key_demand.ask(judge_again).unwrap_or_else(|at_once| at_once());
            }
            outcome => verdict(outcome.map_err(refusal)),
        }
    }

    fn edition(&self) -> u64 {
        self.guards().edition
    }

    fn recall(&self, badge: &Badge) -> Option<Caller> {
        match &self.guards().policy {
            Some(policy) => policy.recall(badge, &self.site.broker, unix_ms()),
            None => {
                Some(Caller::operator(badge.tenant.as_ref().map(|it| self.site.broker.tenant(it))))
            }
        }
    }

    fn check_publish(&self, peer: SocketAddr, events: &[EventBuf]) -> Result<(), Failure> {
        Ok(self.guards().check_publish(&self.site.settings, peer, events)?)
    }

    fn witness_request(&self, visitor: &Visitor, request: &Request) -> Option<Box<dyn FnOnce()>> {
        let line = self.site.audit.line_of(request)?;
        let (site, caller, peer) = (Arc::clone(&self.site), visitor.caller.clone(), visitor.peer);
        Some(Box::new(move || site.audit.write_about(line, &caller, Some(peer))))
    }

    fn witness_delivery(&self, caller: &Caller, delivery: &Delivery) {
        let audit = &self.site.audit;
        audit
            .line_of_delivery(delivery)
            .into_iter()
            .for_each(|line| audit.write_about(line, caller, None));
    }

    fn witness_refusal(&self, caller: &Caller, peer: SocketAddr, failure: &Failure) {
        let line = self.site.audit.line_of_refusal(failure.status, failure.code, &failure.message);
        line.into_iter().for_each(|line| self.site.audit.write_about(line, caller, Some(peer)));
    }

    fn proxies(&self) -> Proxies<'_> {
        Proxies(&self.site.settings.trusted_proxies)
    }

    fn tls(&self) -> Option<Arc<ServerConfig>> {
        self.guards().tls.clone()
    }
}
