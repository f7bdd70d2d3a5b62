//! The cases that read. A live one includes the native publish of each event, and the others do not.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use millrace_client::{
    Data, FeedNotice, FeedOptions, Incoming, PollingClient, SubscribeOptions, Template,
};
use tungstenite::Message;

use super::Case;
use super::bench::{Bench, TOPIC, call, poll_for};
use super::ways_in::{batches, open_socket};
use crate::http::Connection;

pub(super) const CASES: &[(&str, Case)] = &[
    ("live, to a native feed", |bench| live_native(bench, FeedOptions::new(TOPIC))),
    ("live, to a native feed with TLS", |bench| live_native(bench, FeedOptions::new(TOPIC))),
    ("live, to a native feed on a topic pattern and a subject pattern", |bench| {
        live_native(
            bench,
            FeedOptions { subject: Some("EUR/*".into()), ..FeedOptions::new("fx/>") },
        )
    }),
    ("live, to a native feed with an SQL filter", |bench| {
        let filter = Some("type = 'quote' AND subject LIKE '%R/%'".into());
        live_native(bench, FeedOptions { filter, ..FeedOptions::new(TOPIC) })
    }),
    ("live, to SSE", live_sse),
    ("live, to `/ws`", live_multiplexed),
    ("live, from HTTP batches to a native feed", live_from_json),
    ("a snapshot, native", snapshot_native),
    ("a snapshot by HTTP", snapshot_http),
    ("catching up from disk, native", |bench| catch_up(bench, true)),
    ("catching up from disk by SSE", |bench| catch_up(bench, false)),
    ("a backlog, with native acks", backlog_native),
    ("a backlog, by HTTP polls of 1,000 and their acks", backlog_http),
    ("a request and its reply, native, 64 at once", requests),
];

/// Opens a feed, and waits until it is live. Returns the cursor of that.
fn open_feed(client: &mut PollingClient, options: FeedOptions) -> Result<String> {
    let mut cursor = String::new();
    client.feed(options);
    poll_for(client, 1, |_, incoming| match incoming {
        Incoming::Feed(_, FeedNotice::Live(live)) => {
            Ok(usize::from(std::mem::replace(&mut cursor, live).is_empty()))
        }
        other => bail!("{other:?} came before a feed was live"),
    })?;
    Ok(cursor)
}

fn read_native(client: &mut PollingClient, bench: &Bench<'_>) -> Result<()> {
    poll_for(client, bench.events, |sender, incoming| match incoming {
        Incoming::Event(_, _, message) if message.data() == Data::json(&bench.data) => Ok(1),
        Incoming::Delivery(_, tag, _) => Ok(sender.ack(tag).into()),
        Incoming::Feed(_, FeedNotice::Live(_)) | Incoming::Subscribed(_, Ok(())) => Ok(0),
        other => bail!("{other:?} came in place of an event"),
    })
    .map(drop)
}

fn live(
    bench: &Bench<'_>,
    publish: impl FnOnce() -> Result<()> + Send,
    read: impl FnOnce() -> Result<()>,
) -> Result<f64> {
    bench.measure(|| {
        thread::scope(|scope| {
            let publisher = scope.spawn(publish);
            read().and(publisher.join().expect("it does not panic"))
        })
    })
}

fn live_native(bench: &Bench<'_>, options: FeedOptions) -> Result<f64> {
    let mut client = bench.connect()?;
    open_feed(&mut client, options)?;
    live(bench, || bench.publish(), || read_native(&mut client, bench))
}

fn live_from_json(bench: &mut Bench<'_>) -> Result<f64> {
    let (mut client, requests) = (bench.connect()?, batches(bench));
    open_feed(&mut client, FeedOptions::new(TOPIC))?;
    live(bench, || bench.exchange(&requests), || read_native(&mut client, bench))
}

/// A response that is not in chunks, and ends with its connection.
fn get(bench: &Bench<'_>, target: &str) -> Result<BufReader<TcpStream>> {
    let mut stream = TcpStream::connect(("127.0.0.1", bench.port))?;
    stream.set_read_timeout(Some(Duration::from_secs(30)))?;
    stream.write_all(format!("GET {target} HTTP/1.0\r\n\r\n").as_bytes())?;
    Ok(BufReader::with_capacity(256 << 10, stream))
}

fn skip_lines(stream: &mut impl BufRead, start: &str, mut count: usize) -> Result<()> {
    let mut line = Vec::new();
    while count > 0 {
        line.clear();
        ensure!(stream.read_until(b'\n', &mut line)? > 0, "the stream has ended");
        count -= usize::from(line.starts_with(start.as_bytes()));
    }
    Ok(())
}

const SSE_EVENT: &str = r#"data: {"specversion""#;

fn live_sse(bench: &mut Bench<'_>) -> Result<f64> {
    let mut stream = get(bench, &format!("/feed?topic={TOPIC}"))?;
    skip_lines(&mut stream, "event: live", 1)?;
    live(bench, || bench.publish(), || skip_lines(&mut stream, SSE_EVENT, bench.events))
}

fn live_multiplexed(bench: &mut Bench<'_>) -> Result<f64> {
    let mut socket = open_socket(bench)?;
    socket.send(Message::text(format!(r#"{{"op":"feed","id":1,"topic":"{TOPIC}"}}"#)))?;
    let mut skip = |op: &str, mut count: usize| {
        let start = format!(r#"{{"op":"{op}""#);
        while count > 0 {
            count -= usize::from(socket.read()?.into_data().starts_with(start.as_bytes()));
        }
        Ok(())
    };
    skip("live", 1)?;
    live(bench, || bench.publish(), || skip("event", bench.events))
}

/// Publishes events that each have a subject of their own.
fn fill_snapshot(bench: &mut Bench<'_>) -> Result<()> {
    bench.subjects = bench.events;
    bench.publish()
}

fn snapshot_native(bench: &mut Bench<'_>) -> Result<f64> {
    fill_snapshot(bench)?;
    let mut client = bench.connect()?;
    client.feed(FeedOptions { snapshot: true, ..FeedOptions::new(TOPIC) });
    bench.measure(|| read_native(&mut client, bench))
}

fn snapshot_http(bench: &mut Bench<'_>) -> Result<f64> {
    fill_snapshot(bench)?;
    let mut body = String::new();
    let figure = bench.measure(|| {
        Ok(get(bench, &format!("/snapshot?topic={TOPIC}"))?.read_to_string(&mut body).map(drop)?)
    })?;
    ensure!(body.matches("specversion").count() == bench.events, "the snapshot is not whole");
    Ok(figure)
}

fn catch_up(bench: &mut Bench<'_>, is_native: bool) -> Result<f64> {
    let cursor = open_feed(&mut bench.connect()?, FeedOptions::new(TOPIC))?;
    bench.publish()?;
    // A start reads the end of the log, and so brings that back into the page cache.
    bench.restart()?;
    let mut client = bench.connect()?;
    bench.measure(|| match is_native {
        true => {
            client.feed(FeedOptions { after: Some(cursor), ..FeedOptions::new(TOPIC) });
            read_native(&mut client, bench)
        }
        false => skip_lines(
            &mut get(bench, &format!("/feed?topic={TOPIC}&after={cursor}"))?,
            SSE_EVENT,
            bench.events,
        ),
    })
}

/// Leaves all events as the backlog of the subscriber `worker`.
fn fill_backlog(bench: &Bench<'_>) -> Result<Connection> {
    let mut connection = Connection::open(bench.port)?;
    let subscription =
        format!(r#"{{"clientId":"worker","topic":"{TOPIC}","mode":"LOAD_BALANCE"}}"#);
    call(&mut connection, "POST", "/events/subscribe", &subscription)?;
    bench.publish().map(|()| connection)
}

fn backlog_native(bench: &mut Bench<'_>) -> Result<f64> {
    let (_connection, mut client) = (fill_backlog(bench)?, bench.connect()?);
    client.subscribe(SubscribeOptions::new("worker", TOPIC))?;
    bench.measure(|| read_native(&mut client, bench))
}

fn backlog_http(bench: &mut Bench<'_>) -> Result<f64> {
    let (mut connection, mut left) = (fill_backlog(bench)?, bench.events);
    bench.measure(|| {
        while left > 0 {
            let body = call(
                &mut connection,
                "GET",
                "/events/poll?clientId=worker&max=1000&timeoutMs=5000",
                "",
            )?;
            let ids = body
                .split(r#""deliveryId":"#)
                .skip(1)
                .filter_map(|rest| rest.split(',').next())
                .collect_vec();
            ensure!(!ids.is_empty(), "a poll has timed out");
            call(
                &mut connection,
                "POST",
                "/events/ack",
                &format!(r#"{{"deliveryIds":[{}]}}"#, ids.join(",")),
            )?;
            left -= ids.len();
        }
        Ok(())
    })
}

fn requests(bench: &mut Bench<'_>) -> Result<f64> {
    const IN_FLIGHT: usize = 64;
    bench.events = bench.events.min(30_000);
    let (mut client, template) = (bench.connect()?, Template::new("/desk", "quote"));
    client.subscribe(SubscribeOptions::new("worker", TOPIC))?;
    poll_for(&mut client, 1, |_, incoming| {
        Ok(matches!(incoming, Incoming::Subscribed(_, Ok(()))).into())
    })?;
    let (event, timeout) = (template.event(Data::json(&bench.data)), Duration::from_secs(30));
    bench.measure(|| {
        for first in (0..bench.events).step_by(IN_FLIGHT) {
            let count = IN_FLIGHT.min(bench.events - first);
            (0..count).try_for_each(|_| client.request(TOPIC, event, timeout).map(drop))?;
            poll_for(&mut client, count, |sender, incoming| match incoming {
                Incoming::Delivery(_, tag, message) => {
                    sender.reply(message.correlation_id().context("it is no request")?, event)?;
                    sender.ack(tag);
                    Ok(0)
                }
                Incoming::Answer(_, answer) => Ok(answer?.reply.is_some().into()),
                _ => Ok(0),
            })?;
        }
        Ok(())
    })
}
