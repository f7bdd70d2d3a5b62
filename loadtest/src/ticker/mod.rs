//! Publishes made-up prices for the example page. It measures nothing, and reconnects when the
//! broker restarts.

mod market;

use std::collections::BTreeMap;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use clap::{Args, value_parser};
use fastrand::Rng;
use humantime::parse_duration;
use serde_json::Value;

use self::market::{INSTRUMENTS_MAX, Market};
use crate::batcher::Batcher;
use crate::endpoint::{Credentials, Endpoint};
use crate::options::URL;

const TOPIC: &str = "prices";
const TICK: Duration = Duration::from_millis(20);
const RETRY: Duration = Duration::from_millis(250);
const TIMEOUT: Duration = Duration::from_secs(10);
const BATCH_EVENTS_MAX: usize = 1000;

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
    /// If the URL is bad, or the broker is away at the end and so may lack those prices.
    pub fn run(&self) -> Result<BTreeMap<String, f64>> {
        let endpoint = Endpoint::resolve(&self.url, &self.credentials)?;
        let mut market = Market::new(self.instruments, Rng::new());
        let start = Instant::now();
        let is_over = || self.duration.is_some_and(|duration| start.elapsed() >= duration);
        let mut last_error = String::new();
        loop {
            let traded = self.open(&endpoint, &market).and_then(|mut batcher| {
                last_error.clear();
                self.trade(&mut batcher, &mut market, is_over)
            });
            let message = match traded {
                Ok(()) => return Ok(market.prices().collect()),
                Err(error) if is_over() => return Err(error),
                Err(error) => format!("{error:#}"),
            };
            if message != last_error {
                eprintln!("{message}; trying again");
                last_error = message;
            }
            thread::sleep(RETRY);
        }
    }

    /// Connects and publishes every price, since the broker may have lost the last batch, or be a
    /// new one.
    fn open(&self, endpoint: &Endpoint, market: &Market) -> Result<Batcher> {
        let mut batcher = Batcher::connect(endpoint, TOPIC, TIMEOUT)?;
        publish(&mut batcher, market.events())?;
        eprintln!("publishing {} instruments to `{TOPIC}` at {}", self.instruments, self.url);
        Ok(batcher)
    }

    fn trade(
        &self,
        batcher: &mut Batcher,
        market: &mut Market,
        is_over: impl Fn() -> bool,
    ) -> Result<()> {
        let (mut last, mut due_events) = (Instant::now(), 0.0);
        while !is_over() {
            thread::sleep(TICK);
            // Catch up by at most a second, or a slow broker would make the backlog grow without
            // end.
            due_events += last.elapsed().as_secs_f64().min(1.0) * f64::from(self.rate);
            last = Instant::now();
            publish(batcher, (0..due_events as u64).map(|_| market.trade()))?;
            due_events = due_events.fract();
        }
        Ok(())
    }
}

fn publish(batcher: &mut Batcher, mut events: impl Iterator<Item = Value>) -> Result<()> {
    loop {
        let batch: Vec<_> = events.by_ref().take(BATCH_EVENTS_MAX).collect();
        if batch.is_empty() {
            return Ok(());
        }
        batcher.publish(&serde_json::to_vec(&batch)?)?;
    }
}
