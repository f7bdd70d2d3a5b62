//! This instance's etcd lease, and the keys that are tied to it: its membership, and perhaps the
//! leadership.

use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::keys::{self, Member};
use super::meta::Lease;
use super::{Instance, lock};

const POLL_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Clone, Copy)]
pub(super) struct Session {
    pub(super) lease: Lease,
    /// When the last successful grant or keepalive was sent, which is before the meta store
    /// restarted the TTL.
    pub(super) renewed_at: Instant,
}

impl Instance {
    /// Runs until the instance leaves.
    pub(super) fn run_session(&self) {
        let (mut registered, mut next_campaign) = (None, Instant::now());
        while !self.is_leaving.load(SeqCst) {
            let result = self.keep_lease_alive().and_then(|lease| {
                let member =
                    Member { is_backend_up: self.broker.is_backend_up(), ..self.member.clone() };
                if registered != Some((lease, member.is_backend_up)) {
                    self.meta.commit(
                        &[],
                        &[keys::put(keys::member(self.instance_id), &member, Some(lease))],
                    )?;
                    registered = Some((lease, member.is_backend_up));
                }
                if Instant::now() >= next_campaign {
                    self.campaign(lease)?;
                    next_campaign = Instant::now() + self.config.leader_interval;
                }
                Ok(())
            });
            result.unwrap_or_else(|error| tracing::debug!("{error:#}"));
            thread::sleep(POLL_INTERVAL);
        }
    }

    fn keep_lease_alive(&self) -> Result<Lease> {
        let (session, now) = (*lock(&self.session), Instant::now());
        let lease = match session {
            Some(it) if now < it.renewed_at + self.config.keepalive_interval => {
                return Ok(it.lease);
            }
            Some(it) if self.meta.keepalive(it.lease)? => it.lease,
            _ => {
                if lock(&self.session).take().is_some() {
                    tracing::warn!(
                        "the lease has expired, so this instance releases its groups and joins again"
                    );
                    self.status.stats.leases_lost.count_shared();
                }
                self.meta.grant(self.config.lease_ttl())?
            }
        };
        *lock(&self.session) = Some(Session { lease, renewed_at: now });
        Ok(lease)
    }

    fn campaign(&self, lease: Lease) -> Result<()> {
        if lock(&self.state).leader.is_none() {
            let put_leader = keys::put(keys::LEADER, &self.instance_id.to_string(), Some(lease));
            self.meta.commit(&[(keys::LEADER.into(), 0)], &[put_leader])?;
        }
        Ok(())
    }

    pub(super) fn lease(&self) -> Option<Lease> {
        lock(&self.session).map(|session| session.lease)
    }
}
