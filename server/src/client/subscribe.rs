//! `millrace sub`: prints a feed. Standard output carries events only, so that it can be piped.

use std::io::{self, BufWriter, ErrorKind, Write};
use std::num::NonZeroU64;
use std::time::Duration;

use anyhow::{Context, Result};
use millrace_client::{FeedNotice, FeedOptions, Incoming, Message};
use millrace_core::{EventBuf, Parser};
use serde_json::json;

use super::connect::ConnectArgs;

/// Print a topic's events as they are published, one on each line
#[derive(clap::Args)]
pub(crate) struct SubArgs {
    /// The topic to follow
    topic: String,
    /// End after this many events
    #[arg(long, value_name = "N")]
    count: Option<NonZeroU64>,
    #[command(flatten)]
    connect: ConnectArgs,
}

/// Prints events until `--count` is reached or standard output is closed. The feed resumes by itself
/// when its connection is lost.
pub(crate) fn subscribe(args: SubArgs) -> Result<()> {
    let mut client = args.connect.connect()?;
    client.feed(FeedOptions::new(args.topic));
    let remaining = args.count.map_or(u64::MAX, NonZeroU64::get);
    let mut printer =
        Printer { out: BufWriter::new(io::stdout().lock()), parser: Parser::default(), remaining };
    let mut result = Ok(());
    while printer.remaining > 0 && result.is_ok() {
        client.wait(Duration::MAX);
        client.poll(|_, incoming| {
            if printer.remaining > 0 && result.is_ok() {
                result = printer.print(incoming);
            }
        });
        result = result.and(printer.out.flush().context("cannot print the event"));
    }
    match result {
        Err(error)
            if error
                .downcast_ref::<io::Error>()
                .is_some_and(|it| it.kind() == ErrorKind::BrokenPipe) =>
        {
            Ok(())
        }
        result => result,
    }
}

struct Printer<W> {
    out: W,
    parser: Parser,
    remaining: u64,
}

impl<W: Write> Printer<W> {
    fn print(&mut self, incoming: Incoming<'_>) -> Result<()> {
        let notice = match incoming {
            Incoming::Event(_, _, message) => return self.print_event(message),
            Incoming::Feed(_, FeedNotice::Ended(error)) => return Err(error.into()),
            Incoming::Feed(_, FeedNotice::Live(cursor)) => {
                format!("live {}", json!({"cursor": cursor}))
            }
            Incoming::Feed(_, FeedNotice::Resync(reason)) => {
                format!("resync {}", json!({"reason": reason}))
            }
            Incoming::Feed(_, FeedNotice::Stale) => "stale {}".into(),
            Incoming::Disconnected(error) => format!("{error}; trying again"),
            _ => return Ok(()),
        };
        // A closed standard error must not stop the events.
        _ = writeln!(io::stderr(), "{notice}");
        Ok(())
    }

    fn print_event(&mut self, message: Message<'_>) -> Result<()> {
        let event = EventBuf::from_attributes(
            &mut self.parser,
            message.attributes(),
            message.data(),
            usize::MAX,
        )?;
        self.remaining -= 1;
        writeln!(self.out, "{}", event.json()).context("cannot print the event")
    }
}
