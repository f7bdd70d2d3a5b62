//! Handles a control request on the instance that owns its group. The stores process it as they
//! would without a cluster, and the response is sent once the meta store has the result.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use millrace_core::cluster::{
    ControlRequest, ForwardedIdentity, GroupConfig, GroupKey, GroupPosition, GroupQuery,
    Instruction, OwnedGroup,
};
use millrace_core::{ApiError, PartitionOffsets, Subscription};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::{Instance, keys, lock, to_api_error};

pub(super) type ControlResult = Result<ControlResponse, ApiError>;

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum ControlResponse {
    /// The subscription's id, and the owner's URL.
    Subscribed(Uuid, String),
    Count(usize),
    /// Another instance owns the group.
    #[serde(rename = "Elsewhere")]
    NotOwner,
}

impl Instance {
    pub(super) fn handle_request(
        &self,
        key: &GroupKey,
        control_request: ControlRequest,
    ) -> ControlResult {
        let handle = || {
            self.release_if_invalid(key)?;
            if self.fence(key).is_none() && !self.acquire(key)? {
                return Ok(ControlResponse::NotOwner);
            }
            let response = self.apply_request(key, control_request);
            anyhow::ensure!(
                response.is_err() || self.fence(key).is_some(),
                "the group has moved meanwhile"
            );
            self.write_group_config(key)?;
            response
        };
        handle().map_err(to_api_error)
    }

    fn apply_request(
        &self,
        key: &GroupKey,
        control_request: ControlRequest,
    ) -> Result<ControlResponse> {
        let group_config = self.describe(key)?;
        match control_request {
            ControlRequest::Subscribe(subscription, identity) => {
                self.subscribe(key, group_config, subscription, identity)
            }
            ControlRequest::Unsubscribe { client, identity, .. }
                if group_config.as_ref().is_some_and(|it| it.has_member(&client)) =>
            {
                // Commit first, since the topic's next subscriber may start at this group's
                // position.
                self.commit_positions(&mut lock(&self.positions))?;
                Ok(ControlResponse::Count(
                    self.instruct(Instruction::Unsubscribe(client, key.topics.clone(), identity))?
                        .count,
                ))
            }
            ControlRequest::Seek { client, start, .. } => {
                match group_config.filter(|it| it.has_member(&client)) {
                    Some(group_config) => self
                        .seek(key, group_config, GroupPosition::Start(start))
                        .map(|()| ControlResponse::Count(1)),
                    None => Ok(ControlResponse::Count(0)),
                }
            }
            ControlRequest::RemoveGroup(_) => {
                self.instruct(Instruction::GroupQuery(GroupQuery::Release(key.clone())))?;
                Ok(ControlResponse::Count(group_config.is_some().into()))
            }
            ControlRequest::Unsubscribe { .. }
            | ControlRequest::Limit(..)
            | ControlRequest::Rules(_) => Ok(ControlResponse::Count(0)),
        }
    }

    fn subscribe(
        &self,
        key: &GroupKey,
        before: Option<GroupConfig>,
        subscription: Box<Subscription>,
        identity: ForwardedIdentity,
    ) -> Result<ControlResponse> {
        let group_position = match (&before, subscription.start) {
            // All workers of a group are started with the same `start`, and one that joins late
            // must not move the others.
            (Some(group_config), Some(_)) if !group_config.members.is_empty() => None,
            (_, Some(start)) => Some(GroupPosition::Start(start)),
            (Some(_), None) => None,
            (None, None) => Some(self.default_position(key)?),
        };
        let client = subscription.client.clone();
        let join = || {
            let id =
                self.instruct(Instruction::Subscribe(subscription, identity.clone()))?.subscription;
            if let Some((group_position, group_config)) = group_position.zip(self.describe(key)?) {
                self.seek(key, group_config, group_position)?;
            }
            Ok(ControlResponse::Subscribed(id.unwrap_or_default(), self.member.url.clone()))
        };
        join().inspect_err(|_: &anyhow::Error| {
            let undo = match &before {
                None => Instruction::GroupQuery(GroupQuery::Release(key.clone())),
                Some(group_config) if group_config.has_member(&client) => return,
                Some(_) => Instruction::Unsubscribe(client, key.topics.clone(), identity),
            };
            // This fails only if the client belongs to another user, and then it has not joined.
            let _ = self.instruct(undo);
        })
    }

    /// Returns where a new group starts by default. As in EventMesh, events that were published
    /// while nobody subscribed go to the next subscriber.
    fn default_position(&self, key: &GroupKey) -> Result<GroupPosition> {
        if lock(&self.state).has_subscribers(&key.topics) {
            return Ok(GroupPosition::Start(millrace_core::Start::Latest));
        }
        let floor = key
            .topics
            .single()
            .map(|topic| self.read::<PartitionOffsets>(&keys::floor(topic)))
            .transpose()?;
        Ok(floor.flatten().map_or(GroupPosition::Oldest, |floor| GroupPosition::At(floor.into())))
    }

    fn seek(
        &self,
        key: &GroupKey,
        group_config: GroupConfig,
        default_position: GroupPosition,
    ) -> Result<()> {
        let owned_group = OwnedGroup {
            group_config,
            group_positions: BTreeMap::new(),
            default_position,
            is_takeover: false,
        };
        let result = self.instruct(Instruction::TakeOwnership(Arc::new(owned_group)));
        // When one log refuses to move a pattern group, the others may have moved already, so the
        // group must be released. A group on one topic is still where it was.
        if key.topics.single().is_some() {
            result.as_ref().map_err(ApiError::clone)?;
        }
        self.release_on_error(key, || {
            result?;
            self.commit_positions(&mut lock(&self.positions))
        })
    }
}
