//! `millrace sub`: prints a feed. Standard output carries events only, so that it can be piped.

use std::io::{self, BufRead, ErrorKind, Write};
use std::num::NonZeroU64;

use anyhow::{Context, Result};

use super::broker::{Broker, ConnectArgs};
use super::sse::{Message, next_message};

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

/// Prints events until `--count` is reached or standard output is closed.
pub(crate) fn subscribe(args: SubArgs) -> Result<()> {
    let feed = Broker::new(&args.connect)?.feed(&args.topic)?;
    let count = args.count.map_or(u64::MAX, NonZeroU64::get);
    print_feed(feed, count, io::stdout().lock(), io::stderr())
}

fn print_feed(
    mut feed: impl BufRead,
    mut remaining: u64,
    mut events: impl Write,
    mut notices: impl Write,
) -> Result<()> {
    while remaining > 0 {
        let message = next_message(&mut feed).context("lost the connection to the broker")?;
        match message.context("the broker closed the feed")? {
            Message::Event(json) => {
                match writeln!(events, "{json}").and_then(|()| events.flush()) {
                    Ok(()) => remaining -= 1,
                    Err(error) if error.kind() == ErrorKind::BrokenPipe => break,
                    Err(error) => return Err(error).context("cannot print the event"),
                }
            }
            // A closed standard error must not stop the events.
            Message::Notice { name, data } => _ = writeln!(notices, "{name} {data}"),
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    const FEED: &[u8] = b"event: live\ndata: {}\n\ndata: 1\n\ndata: 2\n\ndata: 3\n\n";

    #[test]
    fn only_events_are_counted_and_printed_as_output() {
        let (mut events, mut notices) = (Vec::new(), Vec::new());
        print_feed(FEED, 2, &mut events, &mut notices).unwrap();
        assert_eq!(events, b"1\n2\n");
        assert_eq!(notices, b"live {}\n");
    }

    #[test]
    fn the_end_of_the_feed_is_an_error() {
        let error = print_feed(FEED, 4, io::sink(), io::sink()).unwrap_err();
        assert_eq!(error.to_string(), "the broker closed the feed");
    }

    #[test]
    fn a_closed_output_ends_the_feed_without_an_error() {
        let (_, closed) = io::pipe().unwrap();
        print_feed(FEED, 4, closed, io::sink()).unwrap();
    }
}
