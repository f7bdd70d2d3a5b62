//! The deliveries that one fetch collects from all the groups of its client.

use crate::Delivery;
use crate::leases::Isolation;
use crate::message::{Consumer, Fetch};

pub(crate) struct Batch {
    consumer: Consumer,
    events_left: usize,
    bytes_left: usize,
    /// The response that these deliveries go into has an event already, perhaps from another log.
    response_has_events: bool,
    is_for_stream: bool,
    deliveries: Vec<Delivery>,
    /// Anything but `None` means that the response must end here.
    isolation: Isolation,
}

impl Batch {
    pub(crate) fn new(fetch: &Fetch) -> Self {
        Self {
            consumer: fetch.consumer,
            events_left: fetch.events_max,
            bytes_left: fetch.bytes_max,
            response_has_events: fetch.has_other_deliveries,
            is_for_stream: fetch.is_for_stream(),
            deliveries: Vec::new(),
            isolation: Isolation::None,
        }
    }

    pub(super) fn consumer(&self) -> Consumer {
        self.consumer
    }

    pub(crate) fn is_for_stream(&self) -> bool {
        self.is_for_stream
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.deliveries.is_empty()
    }

    /// How many more events the batch has room for.
    pub(crate) fn room(&self) -> usize {
        if self.isolation == Isolation::None && self.bytes_left > 0 { self.events_left } else { 0 }
    }

    pub(crate) fn isolation(&self) -> Isolation {
        self.isolation
    }

    pub(crate) fn into_deliveries(self) -> Vec<Delivery> {
        self.deliveries
    }

    /// Whether an event with this isolation may be added. If not, no later event may be either.
    pub(super) fn accepts(&mut self, isolation: Isolation) -> bool {
        let must_be_first = isolation != Isolation::None;
        if self.isolation == Isolation::None && must_be_first && self.response_has_events {
            self.isolation = Isolation::Separate;
        }
        self.room() > 0
    }

    pub(super) fn push(&mut self, delivery: Delivery, isolation: Isolation) {
        self.events_left -= 1;
        self.bytes_left = self.bytes_left.saturating_sub(delivery.event().json_len);
        (self.response_has_events, self.isolation) = (true, isolation);
        self.deliveries.push(delivery);
    }
}
