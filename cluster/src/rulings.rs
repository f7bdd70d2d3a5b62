//! What the owner of a group does with a petition about it. The stores judge it as they would alone;
//! it is answered once the meta store has the outcome.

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

use super::{Instance, keys, lock, to_refusal};

pub(super) type Verdict = Result<Ruling, ApiError>;

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Ruling {
    /// With the owner's URL.
    Subscribed(Uuid, String),
    Count(usize),
    /// Another instance owns the group.
    Elsewhere,
}

impl Instance {
    pub(super) fn decide(&self, key: &GroupKey, control_request: ControlRequest) -> Verdict {
        let decide = || {
            self.drop_if_void(key)?;
            if self.fence(key).is_none() && !self.take_on(key)? {
                return Ok(Ruling::Elsewhere);
            }
            let ruling = self.rule(key, control_request);
            anyhow::ensure!(
                ruling.is_err() || self.fence(key).is_some(),
                "the group has moved meanwhile"
            );
            self.write_charter(key)?;
            ruling
        };
        decide().map_err(to_refusal)
    }

    fn rule(&self, key: &GroupKey, control_request: ControlRequest) -> Result<Ruling> {
        let group_config = self.describe(key)?;
        match control_request {
            ControlRequest::Subscribe(wanted, identity) => {
                self.subscribe(key, group_config, wanted, identity)
            }
            ControlRequest::Unsubscribe { client, identity, .. }
                if group_config.as_ref().is_some_and(|it| it.seats(&client)) =>
            {
                // The topic's next subscriber may start where this one has come to.
                self.record_progress(&mut lock(&self.pen))?;
                Ok(Ruling::Count(
                    self.instruct(Instruction::Unsubscribe(client, key.topics.clone(), identity))?
                        .count,
                ))
            }
            ControlRequest::Seek { client, start, .. } => {
                match group_config.filter(|it| it.seats(&client)) {
                    Some(group_config) => self
                        .place(key, group_config, GroupPosition::Start(start))
                        .map(|()| Ruling::Count(1)),
                    None => Ok(Ruling::Count(0)),
                }
            }
            ControlRequest::Unsubscribe { .. }
            | ControlRequest::Limit(..)
            | ControlRequest::Rules(_) => Ok(Ruling::Count(0)),
        }
    }

    fn subscribe(
        &self,
        key: &GroupKey,
        before: Option<GroupConfig>,
        wanted: Box<Subscription>,
        identity: ForwardedIdentity,
    ) -> Result<Ruling> {
        let group_position = match (&before, wanted.start) {
            // Workers are all started with the same `start`; a late one must not move the others.
            (Some(group_config), Some(_)) if !group_config.members.is_empty() => None,
            (_, Some(start)) => Some(GroupPosition::Start(start)),
            (Some(_), None) => None,
            (None, None) => Some(self.usual_stand(key)?),
        };
        let client = wanted.client.clone();
        let join = || {
            let id = self.instruct(Instruction::Subscribe(wanted, identity.clone()))?.subscription;
            if let Some((group_position, group_config)) = group_position.zip(self.describe(key)?) {
                self.place(key, group_config, group_position)?;
            }
            Ok(Ruling::Subscribed(id.unwrap_or_default(), self.member.url.clone()))
        };
        join().inspect_err(|_: &anyhow::Error| {
            let undo = match &before {
                None => Instruction::GroupQuery(GroupQuery::Release(key.clone())),
                Some(group_config) if group_config.seats(&client) => return,
                Some(_) => Instruction::Unsubscribe(client, key.topics.clone(), identity),
            };
            // It is refused only if the client is another user's, who has then not joined.
            let _ = self.instruct(undo);
        })
    }

    /// As in EventMesh, what was published while nobody subscribed goes to whoever comes next.
    fn usual_stand(&self, key: &GroupKey) -> Result<GroupPosition> {
        if lock(&self.view).has_subscribers(&key.topics) {
            return Ok(GroupPosition::Start(millrace_core::Start::Latest));
        }
        let floor = key
            .topics
            .single()
            .map(|topic| self.read::<PartitionOffsets>(&keys::floor(topic)))
            .transpose()?;
        Ok(floor.flatten().map_or(GroupPosition::Oldest, |floor| GroupPosition::At(floor.into())))
    }

    fn place(
        &self,
        key: &GroupKey,
        group_config: GroupConfig,
        otherwise: GroupPosition,
    ) -> Result<()> {
        let adoption = OwnedGroup {
            group_config,
            group_positions: BTreeMap::new(),
            otherwise,
            is_takeover: false,
        };
        let adopted = self.instruct(Instruction::TakeOwnership(Arc::new(adoption)));
        // Under a pattern, the other logs may have moved when one refuses.
        if key.topics.single().is_some() {
            adopted.as_ref().map_err(ApiError::clone)?;
        }
        self.voiding_on_error(key, || {
            adopted?;
            self.record_progress(&mut lock(&self.pen))
        })
    }
}
