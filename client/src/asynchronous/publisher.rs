//! Wills and demand, for tokio.

use tokio::sync::mpsc;

use super::Client;
use crate::{CommandId, DemandChange, DemandId, Error, Event, WillOptions};

/// A will that the broker has stored. Dropping this leaves it there.
pub struct Will {
    client: Client,
    id: CommandId,
    answers: mpsc::UnboundedReceiver<Result<(), Error>>,
}

impl Will {
    pub(super) async fn leave(
        client: &Client,
        topic: &str,
        event: Event<'_>,
        options: WillOptions,
    ) -> Result<Self, Error> {
        let (sender, answers) = mpsc::unbounded_channel();
        let started = client.shared().with_room(|state| {
            state
                .client
                .will(topic, event, options)
                .inspect(|id| _ = state.routes.wills.insert(*id, sender.clone()))
        });
        let mut will = Self { client: client.clone(), id: started.await?, answers };
        drop(sender);
        will.answers.recv().await.unwrap_or(Err(Error::Closed)).map(|()| will)
    }

    /// Waits until the broker refuses the will on a later connection. The client has then given it up.
    pub async fn refusal(&mut self) -> Error {
        loop {
            if let Err(error) = self.answers.recv().await.unwrap_or(Err(Error::Closed)) {
                return error;
            }
        }
    }
}

impl Drop for Will {
    fn drop(&mut self) {
        self.client.shared().lock().routes.wills.remove(&self.id);
    }
}

/// Tells which subjects of a topic have readers. Its changes wait in memory until they are read. Dropping it ends it.
pub struct Demand {
    client: Client,
    id: DemandId,
    changes: mpsc::UnboundedReceiver<Result<DemandChange, Error>>,
}

impl Demand {
    pub(super) fn open(client: &Client, topic: &str) -> Result<Self, Error> {
        let (sender, changes) = mpsc::unbounded_channel();
        let id = client.shared().with(|state| {
            state.client.demand(topic).inspect(|id| _ = state.routes.demands.insert(*id, sender))
        })?;
        Ok(Self { client: client.clone(), id, changes })
    }

    /// Waits for the next change. An error ends the demand.
    pub async fn next(&mut self) -> Result<DemandChange, Error> {
        self.changes.recv().await.unwrap_or(Err(Error::Closed))
    }
}

impl Drop for Demand {
    fn drop(&mut self) {
        self.client.shared().with(|state| {
            state.client.cancel_demand(self.id);
            state.routes.demands.remove(&self.id);
        });
    }
}
