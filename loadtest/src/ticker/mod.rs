//! Publishes made-up prices for the example page, and the order books that have readers. It measures
//! nothing. Its wills mark all of that as stale when it ends.

mod book;
mod market;

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Result, ensure};
use clap::{Args, value_parser};
use fastrand::Rng;
use humantime::parse_duration;
use millrace_client::{
    Data, DemandChange, Error, Incoming, PollingClient, Sender, Template, Value, WillOptions,
};

use self::book::Side;
use self::market::{INSTRUMENTS_MAX, Market};
use crate::endpoint::Credentials;
use crate::options::URL;

const PRICES: &str = "prices";
const BOOKS: &str = "books";
const SOURCE: &str = "/ticker";
const TICK: Duration = Duration::from_millis(20);
const RETRY: Duration = Duration::from_millis(250);

/// The settings of a ticker.
#[derive(Args, Clone, Debug)]
pub struct Ticker {
    /// Where the broker listens
    #[arg(long, default_value = URL)]
    pub url: String,

    /// The credentials for the broker
    #[arg(skip)]
    pub credentials: Credentials,

    /// Number of instruments, each a subject of the topic `prices`
    #[arg(long, default_value_t = 48, value_parser = value_parser!(u32).range(1..=INSTRUMENTS_MAX.into()))]
    pub instruments: u32,

    /// Price changes a second, over all instruments
    #[arg(long, default_value_t = 200, value_parser = value_parser!(u32).range(1..))]
    pub rate: u32,

    /// Stop after this long, and print the closing prices as JSON [default: never]
    #[arg(long, value_parser = parse_duration)]
    pub duration: Option<Duration>,
}

impl Ticker {
    /// Publishes until the duration is over, and returns each instrument's last price.
    ///
    /// # Errors
    ///
    /// If the URL is bad, the broker refuses something, or it is away at the end and so may lack those prices.
    pub fn run(&self) -> Result<BTreeMap<String, f64>> {
        let mut options = self.credentials.connect_options(&self.url)?;
        options.reconnect_pause_max = RETRY;
        let (mut client, mut desk) = (PollingClient::new(options)?, Desk::new(self.instruments));
        let will =
            Template::new(SOURCE, "ticker.ended").attribute("emretain", Value::Boolean(false));
        for topic in [PRICES, BOOKS] {
            client.will(
                topic,
                will.event(Data::json("{}")),
                WillOptions { stale: true, heartbeat_ms: Some(1000) },
            )?;
        }
        client.demand(BOOKS)?;

        let (start, mut last, mut due_trades) = (Instant::now(), Instant::now(), 0.0);
        let mut outage = String::new();
        loop {
            let mut result = Ok(());
            client.poll(|_, incoming| match incoming {
                Incoming::Connected => {
                    eprintln!(
                        "publishing {} instruments to `{PRICES}` at {}",
                        self.instruments, self.url
                    );
                    outage.clear();
                    desk.start_over();
                }
                Incoming::Disconnected(error) if error.to_string() != outage => {
                    outage = error.to_string();
                    eprintln!("{outage}; trying again");
                }
                Incoming::Demand(_, Ok(change)) => desk.on_demand(change),
                // All is published again on the next connection.
                Incoming::Published(_, Err(Error::OutcomeUnknown(_))) => {}
                Incoming::Published(_, Err(error))
                | Incoming::Answer(_, Err(error))
                | Incoming::Demand(_, Err(error)) => result = Err(error),
                _ => {}
            });
            result?;
            // Catch up by at most a second, or a slow broker would make the backlog grow without end.
            due_trades +=
                std::mem::replace(&mut last, Instant::now()).elapsed().as_secs_f64().min(1.0)
                    * f64::from(self.rate);
            if self.duration.is_none_or(|duration| start.elapsed() < duration) {
                (0..due_trades as u64).for_each(|_| _ = desk.changed.insert(desk.market.trade()));
                due_trades = due_trades.fract();
            } else {
                ensure!(outage.is_empty(), outage);
                if desk.changed.is_empty() && client.unanswered().is_empty() {
                    return Ok(desk.market.prices().collect());
                }
            }
            if client.is_connected() {
                desk.publish(&mut client)?;
            }
            client.wait(TICK);
        }
    }
}

/// The market, and what the broker has been told of it.
struct Desk {
    market: Market,
    /// The instruments that have to be published.
    changed: BTreeSet<usize>,
    /// The subjects and patterns of `books` that have readers.
    wanted: BTreeSet<String>,
    /// The bids and asks of the instruments whose books the broker has.
    books: BTreeMap<usize, [Side; 2]>,
    quote: Template,
    whole_book: Template,
    book_patch: Template,
    book_end: Template,
}

impl Desk {
    fn new(instruments: u32) -> Self {
        let book = || Template::new(SOURCE, "book.changed");
        Self {
            market: Market::new(instruments, Rng::new()),
            changed: (0..instruments as usize).collect(),
            wanted: BTreeSet::new(),
            books: BTreeMap::new(),
            quote: Template::new(SOURCE, "price.changed"),
            whole_book: book().attribute("emreplace", Value::Boolean(true)),
            book_patch: book(),
            book_end: book().attribute("emdelete", Value::Boolean(true)),
        }
    }

    /// The broker may have marked everything as stale, or be a new one.
    fn start_over(&mut self) {
        self.changed.extend(0..self.market.instruments.len());
        self.books.clear();
    }

    fn on_demand(&mut self, change: DemandChange) {
        let (DemandChange::Wanted(entry) | DemandChange::Unwanted(entry)) = &change;
        let instruments = self.market.instruments.iter().enumerate();
        self.changed.extend(
            instruments.filter(|(_, it)| covers(entry, &it.symbol)).map(|(index, _)| index),
        );
        match change {
            DemandChange::Wanted(entry) => self.wanted.insert(entry),
            DemandChange::Unwanted(entry) => self.wanted.remove(&entry),
        };
    }

    /// Publishes what has changed, until the client is full.
    fn publish(&mut self, sender: &mut Sender) -> Result<(), Error> {
        while let Some(&index) = self.changed.first() {
            let instrument = &self.market.instruments[index];
            let data = instrument.quote();
            let quote = self
                .quote
                .event(Data::json(&data))
                .subject(&instrument.symbol)
                .time(SystemTime::now());
            match sender.publish(PRICES, quote).and_then(|_| self.publish_book(index, sender)) {
                Err(Error::Full) => break,
                result => result?,
            }
            self.changed.pop_first();
        }
        Ok(())
    }

    /// Both sides are one batch, so that no reader sees a new bid beside an old ask.
    fn publish_book(&mut self, index: usize, sender: &mut Sender) -> Result<(), Error> {
        let (Market { instruments, rng }, known) = (&mut self.market, self.books.remove(&index));
        let instrument = &instruments[index];
        let is_wanted = self.wanted.iter().any(|entry| covers(entry, &instrument.symbol));
        let template = match (is_wanted, &known) {
            (false, None) => return Ok(()),
            // A later reader would take the last book for the present one.
            (false, Some(_)) => &self.book_end,
            (true, None) => &self.whole_book,
            (true, Some(_)) => &self.book_patch,
        };
        let mut sides = known.unwrap_or_default();
        let parts = [("bids", 0, -1), ("asks", 1, 1)].map(|(name, side, sign)| {
            let best = instrument.price + sign * instrument.half_spread();
            (
                format!("{}/{name}", instrument.symbol),
                sides[side].move_to(best, sign * instrument.tick(), rng),
            )
        });
        sender.publish_atomic(
            BOOKS,
            &parts
                .each_ref()
                .map(|(subject, data)| template.event(Data::json(data)).subject(subject)),
        )?;
        self.books.extend(is_wanted.then_some((index, sides)));
        Ok(())
    }
}

/// Whether a subject or a pattern may match a side of an instrument's book.
fn covers(entry: &str, symbol: &str) -> bool {
    entry.split('/').next().is_some_and(|first| [symbol, "*", ">"].contains(&first))
}
