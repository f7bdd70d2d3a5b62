//! The source of every [`Report::Up`] and [`Report::Down`].
//!
//! RocketMQ is up while any broker of our cluster responds. That can hold without a name server,
//! since topics that are in use need none.

use std::rc::Rc;
use std::time::{Duration, Instant};

use futures_util::future::{join, select_ok};
use serde_json::json;
use tokio::time::sleep;

use super::client::Client;
use super::error::{Result, is_denied, response_error};
use super::pool::Traffic;
use super::task;
use super::wire::{Request, request_code};
use crate::Report;

const PROBE_INTERVAL: Duration = Duration::from_secs(2);

pub(super) async fn watch(client: Rc<Client>) {
    let retry_interval = client.options.retry_interval;
    let (mut brokers, mut backoff) = (Vec::new(), client.backoff());
    let (mut is_up, mut reported_down_at) = (false, None::<Instant>);
    loop {
        client.topics.remove_unused();
        match probe(&client, &mut brokers).await {
            Ok(()) => {
                if !is_up {
                    (client.report)(Report::Up);
                    (is_up, reported_down_at, backoff) = (true, None, client.backoff());
                }
                sleep(PROBE_INTERVAL).await;
            }
            Err(error) => {
                // The first attempts come quickly, but the caller counts reports towards giving up.
                if reported_down_at.is_none_or(|at| at.elapsed() >= retry_interval) {
                    (client.report)(Report::Down(error));
                    (is_up, reported_down_at) = (false, Some(Instant::now()));
                }
                backoff.wait().await;
            }
        }
    }
}

/// Sends a heartbeat to each known broker, and meanwhile refreshes the list of brokers.
async fn probe(client: &Rc<Client>, brokers: &mut Vec<String>) -> Result<()> {
    if brokers.is_empty() {
        *brokers = client.cluster().await?;
    }
    // The slower ones keep running, since a heartbeat that times out closes the connection on which
    // readers wait.
    let heartbeats = brokers
        .iter()
        .map(|broker| task::spawn_detached(send_heartbeat(client.clone(), broker.clone())));
    let (result, cluster) = join(select_ok(heartbeats), client.cluster()).await;
    match cluster {
        Ok(cluster) => *brokers = cluster,
        Err(error) => tracing::debug!("{error}"),
    }
    result.map(drop)
}

async fn send_heartbeat(client: Rc<Client>, broker: String) -> Result<()> {
    let heartbeat = json!({
        "clientID": format!("millrace@{}", std::process::id()),
        "producerDataSet": [{ "groupName": client.groups.send }],
        "consumerDataSet": [],
    });
    let request = Request::new(request_code::HEARTBEAT).with_body(heartbeat.to_string());
    let response = client.broker(&broker, Traffic::Reads).await?.call(&request).await?;
    // A broker that is merely busy still counts as up.
    if is_denied(&response) { Err(response_error(&response)) } else { Ok(()) }
}
