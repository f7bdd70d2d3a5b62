//! What the owner of a group does with a petition about it. The stores judge it as they would alone;
//! it is answered once the meta store has the outcome.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use millrace_core::cluster::{
    Adoption, Charter, Duty, GroupKey, Instruction, Passport, Petition, Stand,
};
use millrace_core::{Frontier, Refusal, Subscription};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::{Instance, keys, lock, to_refusal};

pub(super) type Verdict = Result<Ruling, Refusal>;

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Ruling {
    /// With the owner's URL.
    Subscribed(Uuid, String),
    Count(usize),
    /// Another instance owns the group.
    Elsewhere,
}

impl Instance {
    pub(super) fn decide(&self, key: &GroupKey, petition: Petition) -> Verdict {
        let decide = || {
            self.drop_if_void(key)?;
            if self.fence(key).is_none() && !self.take_on(key)? {
                return Ok(Ruling::Elsewhere);
            }
            let ruling = self.rule(key, petition);
            anyhow::ensure!(
                ruling.is_err() || self.fence(key).is_some(),
                "the group has moved meanwhile"
            );
            self.write_charter(key)?;
            ruling
        };
        decide().map_err(to_refusal)
    }

    fn rule(&self, key: &GroupKey, petition: Petition) -> Result<Ruling> {
        let charter = self.describe(key)?;
        match petition {
            Petition::Subscribe(wanted, passport) => self.subscribe(key, charter, wanted, passport),
            Petition::Unsubscribe { client, passport, .. }
                if charter.as_ref().is_some_and(|it| it.seats(&client)) =>
            {
                // The topic's next subscriber may start where this one has come to.
                self.record_progress(&mut lock(&self.pen))?;
                Ok(Ruling::Count(
                    self.instruct(Instruction::Unsubscribe(client, key.topics.clone(), passport))?
                        .count,
                ))
            }
            Petition::Seek { client, start, .. } => match charter.filter(|it| it.seats(&client)) {
                Some(charter) => {
                    self.place(key, charter, Stand::Start(start)).map(|()| Ruling::Count(1))
                }
                None => Ok(Ruling::Count(0)),
            },
            Petition::Unsubscribe { .. } | Petition::Limit(..) | Petition::Rules(_) => {
                Ok(Ruling::Count(0))
            }
        }
    }

    fn subscribe(
        &self,
        key: &GroupKey,
        before: Option<Charter>,
        wanted: Box<Subscription>,
        passport: Passport,
    ) -> Result<Ruling> {
        let stand = match (&before, wanted.start) {
            // Workers are all started with the same `start`; a late one must not move the others.
            (Some(charter), Some(_)) if !charter.members.is_empty() => None,
            (_, Some(start)) => Some(Stand::Start(start)),
            (Some(_), None) => None,
            (None, None) => Some(self.usual_stand(key)?),
        };
        let client = wanted.client.clone();
        let join = || {
            let id = self.instruct(Instruction::Subscribe(wanted, passport.clone()))?.subscription;
            if let Some((stand, charter)) = stand.zip(self.describe(key)?) {
                self.place(key, charter, stand)?;
            }
            Ok(Ruling::Subscribed(id.unwrap_or_default(), self.member.url.clone()))
        };
        join().inspect_err(|_: &anyhow::Error| {
            let undo = match &before {
                None => Instruction::Duty(Duty::Release(key.clone())),
                Some(charter) if charter.seats(&client) => return,
                Some(_) => Instruction::Unsubscribe(client, key.topics.clone(), passport),
            };
            // It is refused only if the client is another user's, who has then not joined.
            let _ = self.instruct(undo);
        })
    }

    /// As in EventMesh, what was published while nobody subscribed goes to whoever comes next.
    fn usual_stand(&self, key: &GroupKey) -> Result<Stand> {
        if lock(&self.view).has_subscribers(&key.topics) {
            return Ok(Stand::Start(millrace_core::Start::Latest));
        }
        let floor = key
            .topics
            .single()
            .map(|topic| self.read::<Frontier>(&keys::floor(topic)))
            .transpose()?;
        Ok(floor.flatten().map_or(Stand::Oldest, |floor| Stand::At(floor.into())))
    }

    fn place(&self, key: &GroupKey, charter: Charter, otherwise: Stand) -> Result<()> {
        let adoption = Adoption { charter, stands: BTreeMap::new(), otherwise, is_takeover: false };
        let adopted = self.instruct(Instruction::Adopt(Arc::new(adoption)));
        // Under a pattern, the other logs may have moved when one refuses.
        if key.topics.single().is_some() {
            adopted.as_ref().map_err(Refusal::clone)?;
        }
        self.voiding_on_error(key, || {
            adopted?;
            self.record_progress(&mut lock(&self.pen))
        })
    }
}
