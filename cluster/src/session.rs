//! This instance's lease, and what hangs on it: its membership, and perhaps the leadership.

use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::keys::{self, Member};
use super::meta::Lease;
use super::{Instance, lock};

const STEP: Duration = Duration::from_millis(100);

#[derive(Clone, Copy)]
pub(super) struct Session {
    pub(super) lease: Lease,
    /// When the call began that last renewed it, which is before the meta store started its clock.
    pub(super) renewed: Instant,
}

impl Instance {
    /// Goes on until the instance leaves.
    pub(super) fn attend(&self) {
        let (mut introduced, mut next_bid) = (None, Instant::now());
        while !self.is_leaving.load(SeqCst) {
            let outcome = self.keep_lease().and_then(|lease| {
                let member = Member { able: self.host.is_able(), ..self.member.clone() };
                if introduced != Some((lease, member.able)) {
                    self.meta.commit(
                        &[],
                        &[keys::put(keys::member(self.instance_id), &member, Some(lease))],
                    )?;
                    introduced = Some((lease, member.able));
                }
                if Instant::now() >= next_bid {
                    self.bid_for_leadership(lease)?;
                    next_bid = Instant::now() + self.config.leader_interval;
                }
                Ok(())
            });
            outcome.unwrap_or_else(|error| tracing::debug!("{error:#}"));
            thread::sleep(STEP);
        }
    }

    fn keep_lease(&self) -> Result<Lease> {
        let (session, renewed) = (*lock(&self.session), Instant::now());
        let lease = match session {
            Some(it) if renewed < it.renewed + self.config.keepalive_interval => {
                return Ok(it.lease);
            }
            Some(it) if self.meta.renew(it.lease)? => it.lease,
            _ => {
                if lock(&self.session).take().is_some() {
                    tracing::warn!(
                        "the lease has run out, so this instance gives up its groups and joins anew"
                    );
                    self.status.stats.leases_lost.count_shared();
                }
                self.meta.grant(self.config.lease_time())?
            }
        };
        *lock(&self.session) = Some(Session { lease, renewed });
        Ok(lease)
    }

    fn bid_for_leadership(&self, lease: Lease) -> Result<()> {
        if lock(&self.view).leader.is_none() {
            let claim = keys::put(keys::LEADER, &self.instance_id.to_string(), Some(lease));
            self.meta.commit(&[(keys::LEADER.into(), 0)], &[claim])?;
        }
        Ok(())
    }

    pub(super) fn lease(&self) -> Option<Lease> {
        lock(&self.session).map(|session| session.lease)
    }
}
