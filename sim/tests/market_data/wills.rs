//! Publishers that each set one price and leave a will. Then they withdraw it, die, or live until a crash.
//!
//! In the end, a will has been published and its price is stale if and only if its publisher has died, or has
//! not come back after a crash. Only one whose request had no answer at a crash may have either.

use fastrand::Rng;
use millrace_core::{Caller, FeedRequest, InitialState, Request, Will, WillOwner};
use serde_json::{Value, json};

use crate::WILLS_CONN;
use crate::process::{Output, Process, event_of, name};

const TOPIC: &str = "w";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Fate {
    Alive,
    Withdrawn,
    Dead,
    LostInCrash,
    Unknown,
}

#[derive(Default)]
pub(crate) struct Wills {
    publishers: Vec<Fate>,
    /// The publishers whose requests are unanswered. Nothing else is done meanwhile.
    busy: Vec<usize>,
    unanswered: usize,
}

fn event(publisher: usize, subject: &str) -> Value {
    let (source, subject) = (format!("/{publisher}"), format!("{subject}/{publisher}"));
    json!({ "specversion": "1.0", "id": subject, "source": source, "type": "t", "subject": subject, "data": { "n": publisher } })
}

impl Wills {
    fn request(&mut self, publisher: usize, request: Request, process: &mut Process) {
        process.request(WILLS_CONN, request);
        self.busy.push(publisher);
        self.unanswered += 1;
    }

    fn leave(&mut self, publisher: usize, process: &mut Process) {
        let (owner, event) = (WillOwner(publisher as u128), event_of(&event(publisher, "will")));
        let will = Will { owner, event, marks_stale: true, login: String::new() };
        self.request(publisher, Request::Will(name(TOPIC), Box::new(will)), process);
    }

    pub(crate) fn tick(&mut self, process: &mut Process, rng: &mut Rng) {
        if self.unanswered > 0 || rng.u8(..40) > 0 {
            return;
        }
        let alive = Vec::from_iter(
            (0..self.publishers.len()).filter(|it| self.publishers[*it] == Fate::Alive),
        );
        match (rng.choice(alive), rng.u8(..4)) {
            (Some(publisher), 0) => {
                self.publishers[publisher] = Fate::Withdrawn;
                self.request(
                    publisher,
                    Request::WithdrawWills(name(TOPIC), WillOwner(publisher as u128)),
                    process,
                );
            }
            (Some(publisher), 1) => {
                self.publishers[publisher] = Fate::Dead;
                process.shard(WILLS_CONN).publish_wills(
                    name(TOPIC),
                    WillOwner(publisher as u128),
                    &Caller::default(),
                );
            }
            _ => {
                let publisher = self.publishers.len();
                self.publishers.push(Fate::Alive);
                let events = event_of(&event(publisher, "price")).into();
                self.request(publisher, Request::Publish { topic: name(TOPIC), events }, process);
                self.leave(publisher, process);
            }
        }
    }

    pub(crate) fn receive(&mut self, output: Output) {
        let Output::Answer(answer) = output else { panic!("a publisher gets only answers") };
        answer.unwrap();
        self.unanswered -= 1;
        if self.unanswered == 0 {
            self.busy.clear();
        }
    }

    pub(crate) fn on_restart(&mut self, process: &mut Process, rng: &mut Rng) {
        self.unanswered = 0;
        self.busy.drain(..).for_each(|publisher| self.publishers[publisher] = Fate::Unknown);
        for publisher in 0..self.publishers.len() {
            match self.publishers[publisher] {
                Fate::Alive if rng.bool() => self.leave(publisher, process),
                Fate::Alive => self.publishers[publisher] = Fate::LostInCrash,
                _ => {}
            }
        }
    }

    /// Returns how many wills were published because of a crash.
    pub(crate) fn check_end(&self, process: &mut Process) -> usize {
        let request = FeedRequest {
            initial: InitialState::SNAPSHOT,
            initial_only: true,
            ..FeedRequest::new(name(TOPIC).into())
        };
        let id = process.request_id(WILLS_CONN);
        process.shard(WILLS_CONN).open_feed(id, WILLS_CONN, (), &Caller::default(), request);
        let snapshot =
            Vec::from_iter(process.settle().into_iter().filter_map(|output| match output {
                Output::Event(received) => Some(received.event),
                _ => None,
            }));
        for (publisher, fate) in
            self.publishers.iter().enumerate().filter(|(_, fate)| **fate != Fate::Unknown)
        {
            let [will, price] = ["will", "price"].map(|it| {
                snapshot.iter().find(|found| found["subject"] == event(publisher, it)["subject"])
            });
            let (is_gone, price) = (matches!(fate, Fate::Dead | Fate::LostInCrash), price.unwrap());
            assert_eq!(
                (will.is_some(), price["emstale"] == true),
                (is_gone, is_gone),
                "publisher {publisher} is {fate:?}"
            );
            assert_eq!(price["data"]["n"], publisher);
        }
        self.publishers.iter().filter(|fate| **fate == Fate::LostInCrash).count()
    }
}
