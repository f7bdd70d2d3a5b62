//! Takes the petitions of this instance's clients to wherever they are decided.

use std::sync::{Mutex, mpsc};
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use millrace_core::cluster::{ControlRequest, ForwardedIdentity, GroupKey};
use millrace_core::relay::{ControlRequester, Input};
use millrace_core::{Answer, ApiError, ErrorCode, Name, Subscription, Topics};

use super::custody::Chore;
use super::meta::Change;
use super::rulings::Ruling;
use super::{Instance, keys, lock, to_refusal};

pub(super) const CLERKS: usize = 8;
pub(super) const PETITIONS_QUEUED_MAX: usize = 20_000;

const GROUPS_MAX: usize = 100_000;
const LIMITS_MAX: usize = 100_000;

/// How long a petition waits for the view, or for its group to have an owner that can be reached.
const PATIENCE: Duration = Duration::from_secs(5);
const RETRY: Duration = Duration::from_millis(20);

impl Instance {
    pub(super) fn serve_desk(
        &self,
        queue: &Mutex<mpsc::Receiver<(ControlRequester, ControlRequest)>>,
    ) {
        loop {
            let Ok((requester, control_request)) = lock(queue).recv() else { return };
            self.host
                .post(Input::Answer(requester, self.handle(control_request).map_err(to_refusal)));
        }
    }

    fn handle(&self, control_request: ControlRequest) -> Result<Answer> {
        self.catch_up()?;
        let keys = match &control_request {
            ControlRequest::Subscribe(wanted, identity) => vec![self.admit(wanted, identity)?],
            ControlRequest::Unsubscribe { client, topics, .. } => {
                self.groups_of(client, topics.as_ref())
            }
            ControlRequest::Seek { client, topics, .. } => self.groups_of(client, Some(topics)),
            ControlRequest::Limit(topic, limit) => {
                let (had_one, count) = {
                    let view = lock(&self.view);
                    (view.limits.contains_key(topic), view.limits.len())
                };
                ensure!(
                    had_one || limit.is_none() || count < LIMITS_MAX,
                    too_many(LIMITS_MAX, "rate limits")
                );
                let key = keys::limit(topic);
                self.share(
                    limit.map_or(Change::Delete(key.clone()), |limit| keys::put(key, &limit, None)),
                )?;
                return Ok(Answer::Count(had_one.into()));
            }
            ControlRequest::Rules(text) => {
                self.host.check_rules(text)?;
                self.share(keys::put(keys::RULES, text, None))?;
                return Ok(Answer::Count(1));
            }
        };
        let mut count = 0;
        for key in keys {
            match self.take_to_owner(&key, &control_request)? {
                Ruling::Subscribed(id, url) => return Ok(Answer::SubscribedAt(id, url)),
                Ruling::Count(more) => count += more,
                Ruling::Elsewhere => bail!("the instance that owns the group cannot be reached"),
            }
        }
        Ok(Answer::Count(count))
    }

    /// Waits until the view has all that any instance has answered a client for.
    fn catch_up(&self) -> Result<()> {
        ensure!(self.status.fault().is_none(), "the meta store is away");
        let edition = self.meta.list(keys::EDITION)?.0.first().map_or(0, |entry| entry.modified);
        let is_behind = |view: &mut super::view::View| !view.is_current || view.revision < edition;
        let (_view, wait) = self
            .view_changed
            .wait_timeout_while(lock(&self.view), PATIENCE, is_behind)
            .expect("a panic aborts");
        ensure!(!wait.timed_out(), "the meta store's changes do not arrive");
        Ok(())
    }

    /// It is in force here when this returns, and elsewhere a moment later.
    fn share(&self, change: Change) -> Result<()> {
        self.meta.commit(&[], &[change, keys::new_edition()])?;
        self.catch_up()?;
        self.enforce();
        Ok(())
    }

    fn groups_of(&self, client: &Name, topics: Option<&Topics>) -> Vec<GroupKey> {
        let is_meant = |key: &&GroupKey| topics.is_none_or(|topics| *topics == key.topics);
        lock(&self.view).groups_of(client).filter(is_meant).cloned().collect()
    }

    /// Checks what no single owner can.
    fn admit(
        &self,
        wanted: &Subscription,
        identity: &ForwardedIdentity,
    ) -> Result<GroupKey, ApiError> {
        identity.check_owner(lock(&self.view).users.get(&wanted.client))?;
        let key = GroupKey::of(wanted);
        if key.topics.single().is_none() && key.topics.name().is_dead_letters() {
            return Err(ApiError::new(
                ErrorCode::Unsupported,
                "in a cluster, subscribe to each dead-letter topic by its name",
            ));
        }
        if self.groups_of(&wanted.client, Some(&key.topics)).iter().any(|other| *other != key) {
            let message = "clientId already subscribes to this topic with another mode or group; unsubscribe first";
            return Err(ApiError::new(ErrorCode::Conflict, message));
        }
        let view = lock(&self.view);
        match view.groups.len() < GROUPS_MAX || view.groups.contains_key(&key) {
            true => Ok(key),
            false => Err(too_many(GROUPS_MAX, "groups and subscriptions of their own")),
        }
    }

    fn take_to_owner(&self, key: &GroupKey, control_request: &ControlRequest) -> Result<Ruling> {
        let deadline = Instant::now() + PATIENCE;
        loop {
            let view = lock(&self.view);
            let owner = view
                .owners
                .get(key)
                .map(|(instance_id, _)| *instance_id)
                .or_else(|| view.candidates(key).first().copied());
            drop(view);
            let (answer, verdict) = mpsc::channel();
            match owner {
                Some(instance_id) if instance_id == self.instance_id => {
                    self.assign(
                        key.clone(),
                        Chore::Decide(
                            control_request.clone(),
                            Box::new(move |it| _ = answer.send(it)),
                        ),
                    );
                }
                Some(instance_id) => self.links.sue(instance_id, key, control_request, answer),
                None => drop(answer),
            }
            // A link that breaks drops the sender. To ask again does no harm.
            match verdict.recv().unwrap_or(Ok(Ruling::Elsewhere))? {
                Ruling::Elsewhere if Instant::now() < deadline => std::thread::sleep(RETRY),
                Ruling::Elsewhere if owner.is_none() => bail!("no instance reaches the backend"),
                ruling => return Ok(ruling),
            }
        }
    }
}

fn too_many(max: usize, what: &str) -> ApiError {
    ApiError::new(ErrorCode::LimitReached, format!("a cluster may have {max} {what}"))
}
