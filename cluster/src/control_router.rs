//! Routes the control requests of this instance's clients. A request about a group goes to the
//! group's owner, and rate limits and rules go straight to the meta store.

use std::sync::{Mutex, mpsc};
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use millrace_core::cluster::{ControlRequest, ForwardedIdentity, GroupKey};
use millrace_core::relay::{ControlRequester, Input};
use millrace_core::{Answer, ApiError, ErrorCode, Name, Subscription, Topics};

use super::control_handler::ControlResponse;
use super::meta::Change;
use super::ownership::GroupJob;
use super::state::ClusterState;
use super::{Instance, keys, lock, to_api_error};

pub(super) const THREADS: usize = 8;
pub(super) const QUEUED_REQUESTS_MAX: usize = 20_000;

const GROUPS_MAX: usize = 100_000;
const LIMITS_MAX: usize = 100_000;

/// How long a request waits for the cluster state to catch up, or for its group to have a reachable
/// owner.
const WAIT_TIMEOUT: Duration = Duration::from_secs(5);
const RETRY_DELAY: Duration = Duration::from_millis(20);

impl Instance {
    pub(super) fn run_control_router(
        &self,
        queue: &Mutex<mpsc::Receiver<(ControlRequester, ControlRequest)>>,
    ) {
        loop {
            let Ok((requester, control_request)) = lock(queue).recv() else { return };
            self.broker.send_to_relay(Input::Answer(
                requester,
                self.route_request(control_request).map_err(to_api_error),
            ));
        }
    }

    fn route_request(&self, control_request: ControlRequest) -> Result<Answer> {
        self.await_current_state()?;
        let keys = match &control_request {
            ControlRequest::Subscribe(subscription, identity) => {
                vec![self.validate_subscription(subscription, identity)?]
            }
            ControlRequest::Unsubscribe { client, topics, .. } => {
                self.groups_of(client, topics.as_ref())
            }
            ControlRequest::Seek { client, topics, .. } => self.groups_of(client, Some(topics)),
            ControlRequest::RemoveGroup(key) => vec![key.clone()],
            ControlRequest::Limit(topic, limit) => {
                let (had_limit, count) = {
                    let state = lock(&self.state);
                    (state.limits.contains_key(topic), state.limits.len())
                };
                ensure!(
                    had_limit || limit.is_none() || count < LIMITS_MAX,
                    too_many(LIMITS_MAX, "rate limits")
                );
                let key = keys::limit(topic);
                self.write_shared_setting(
                    limit.map_or(Change::Delete(key.clone()), |limit| keys::put(key, &limit, None)),
                )?;
                return Ok(Answer::Count(had_limit.into()));
            }
            ControlRequest::Rules(text) => {
                self.broker.check_rules(text)?;
                self.write_shared_setting(keys::put(keys::RULES, text, None))?;
                return Ok(Answer::Count(1));
            }
        };
        let mut count = 0;
        for key in keys {
            match self.send_to_owner(&key, &control_request)? {
                ControlResponse::Subscribed(id, url) => return Ok(Answer::SubscribedAt(id, url)),
                ControlResponse::Count(added) => count += added,
                ControlResponse::NotOwner => {
                    bail!("the instance that owns the group cannot be reached")
                }
            }
        }
        Ok(Answer::Count(count))
    }

    /// Waits until the cluster state includes every change that any instance has confirmed to a
    /// client.
    fn await_current_state(&self) -> Result<()> {
        ensure!(self.status.error().is_none(), "the meta store is unreachable");
        let version =
            self.meta.list(keys::CONFIG_VERSION)?.0.first().map_or(0, |entry| entry.mod_revision);
        let is_behind = |state: &mut ClusterState| !state.is_current || state.revision < version;
        let (_state, wait) = self
            .state_changed
            .wait_timeout_while(lock(&self.state), WAIT_TIMEOUT, is_behind)
            .expect("a panic aborts");
        ensure!(!wait.timed_out(), "the meta store's changes do not arrive");
        Ok(())
    }

    /// Writes a shared setting. It applies on this instance when this returns, and on the others a
    /// moment later.
    fn write_shared_setting(&self, change: Change) -> Result<()> {
        self.meta.commit(&[], &[change, keys::bump_config_version()])?;
        self.await_current_state()?;
        self.apply_shared_settings();
        Ok(())
    }

    fn groups_of(&self, client: &Name, topics: Option<&Topics>) -> Vec<GroupKey> {
        let is_selected = |key: &&GroupKey| topics.is_none_or(|topics| *topics == key.topics);
        lock(&self.state).groups_of(client).filter(is_selected).cloned().collect()
    }

    /// Validates a subscription against the limits and conflicts that span groups, which no single
    /// owner can see.
    fn validate_subscription(
        &self,
        subscription: &Subscription,
        identity: &ForwardedIdentity,
    ) -> Result<GroupKey, ApiError> {
        identity.check_owner(lock(&self.state).users.get(&subscription.client))?;
        let key = GroupKey::of(subscription);
        if key.topics.single().is_none() && key.topics.name().is_dead_letters() {
            return Err(ApiError::new(
                ErrorCode::Unsupported,
                "in a cluster, subscribe to each dead-letter topic by its name",
            ));
        }
        if self.groups_of(&subscription.client, Some(&key.topics)).iter().any(|other| *other != key)
        {
            let message = "clientId already subscribes to this topic with another mode or group; unsubscribe first";
            return Err(ApiError::new(ErrorCode::Conflict, message));
        }
        let state = lock(&self.state);
        if state.groups.len() >= GROUPS_MAX && !state.groups.contains_key(&key) {
            return Err(too_many(GROUPS_MAX, "groups and subscriptions of their own"));
        }
        Ok(key)
    }

    fn send_to_owner(
        &self,
        key: &GroupKey,
        control_request: &ControlRequest,
    ) -> Result<ControlResponse> {
        let deadline = Instant::now() + WAIT_TIMEOUT;
        loop {
            let state = lock(&self.state);
            let owner = state
                .owners
                .get(key)
                .map(|(instance_id, _)| *instance_id)
                .or_else(|| state.candidates(key).first().copied());
            drop(state);
            let (sender, receiver) = mpsc::channel();
            match owner {
                Some(instance_id) if instance_id == self.instance_id => {
                    let respond = Box::new(move |result| _ = sender.send(result));
                    self.queue_job(
                        key.clone(),
                        GroupJob::HandleRequest(control_request.clone(), respond),
                    );
                }
                Some(instance_id) => {
                    self.links.send_control_request(instance_id, key, control_request, sender)
                }
                None => drop(sender),
            }
            // A link that breaks drops the sender. Sending the request again is harmless.
            match receiver.recv().unwrap_or(Ok(ControlResponse::NotOwner))? {
                ControlResponse::NotOwner if Instant::now() < deadline => {
                    std::thread::sleep(RETRY_DELAY)
                }
                ControlResponse::NotOwner if owner.is_none() => {
                    bail!("no instance reaches the backend")
                }
                response => return Ok(response),
            }
        }
    }
}

fn too_many(max: usize, what: &str) -> ApiError {
    ApiError::new(ErrorCode::LimitReached, format!("a cluster may have {max} {what}"))
}
