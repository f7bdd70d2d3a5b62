//! The source of every [`Report::Up`] and [`Report::Down`].
//!
//! RocketMQ is up while any broker of our cluster answers. That may be so without a name server,
//! since topics that are in use need none.

use std::rc::Rc;
use std::time::{Duration, Instant};

use futures_util::future::{join, select_ok};
use serde_json::json;
use tokio::time::sleep;

use super::client::Client;
use super::fault::{is_denied, refusal};
use super::pool::Traffic;
use super::task;
use super::wire::{Request, ask};
use crate::{Fault, Report};

const PROBE_INTERVAL: Duration = Duration::from_secs(2);

pub(super) async fn watch(client: Rc<Client>) {
    let retry_interval = client.common.retry_interval;
    let (mut brokers, mut backoff) = (Vec::new(), client.backoff());
    let (mut is_up, mut said_down) = (false, None::<Instant>);
    loop {
        client.topics.forget_unused();
        match probe(&client, &mut brokers).await {
            Ok(()) => {
                if !is_up {
                    (client.report)(Report::Up);
                    (is_up, said_down, backoff) = (true, None, client.backoff());
                }
                sleep(PROBE_INTERVAL).await;
            }
            Err(fault) => {
                // The first attempts come quickly, but the caller counts reports towards giving up.
                if said_down.is_none_or(|said| said.elapsed() >= retry_interval) {
                    (client.report)(Report::Down(fault));
                    (is_up, said_down) = (false, Some(Instant::now()));
                }
                backoff.wait().await;
            }
        }
    }
}

/// Greets the brokers, and meanwhile asks which there are now.
async fn probe(client: &Rc<Client>, brokers: &mut Vec<String>) -> Result<(), Fault> {
    if brokers.is_empty() {
        *brokers = client.cluster().await?;
    }
    // The slower ones keep running, since a heartbeat that times out closes the connection on which
    // readers wait.
    let greetings =
        brokers.iter().map(|broker| task::spawn_detached(greet(client.clone(), broker.clone())));
    let (greeted, cluster) = join(select_ok(greetings), client.cluster()).await;
    match cluster {
        Ok(cluster) => *brokers = cluster,
        Err(fault) => tracing::debug!("{fault}"),
    }
    greeted.map(drop)
}

async fn greet(client: Rc<Client>, broker: String) -> Result<(), Fault> {
    let heartbeat = json!({
        "clientID": format!("millrace@{}", std::process::id()),
        "producerDataSet": [{ "groupName": client.groups.send }],
        "consumerDataSet": [],
    });
    let request = Request::new(ask::HEARTBEAT).with_body(heartbeat.to_string());
    let response = client.broker(&broker, Traffic::Reads).await?.ask(&request).await?;
    // A broker that is merely busy is still there.
    if is_denied(&response) { Err(refusal(&response)) } else { Ok(()) }
}
