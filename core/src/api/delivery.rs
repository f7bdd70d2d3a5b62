//! An event on its way to a subscriber, and the id by which it is acknowledged.

use std::fmt;
use std::str::FromStr;

use millrace_wal::{DetachedEvent, Epoch, Event, Offset, StoredEvent};

use crate::ids::{GroupId, InstanceId};
use crate::{ApiError, ErrorCode, EventBuf, EventRef, LogId, Name, Parser};

/// Identifies the delivery of one event to one group, across attempts and restarts.
///
/// The id contains the address of the delivery's state, so an ack needs no lookup table. The group
/// id is random and the epoch is that of the event's frame, so neither a wiped directory nor a
/// reused offset repeats an id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct DeliveryId {
    /// In a cluster, the instance that has the log.
    pub(crate) instance_id: Option<InstanceId>,
    pub(crate) log: LogId,
    pub(crate) group: GroupId,
    pub(crate) epoch: Epoch,
    pub(crate) offset: Offset,
    /// For a replay, the offset of the dead letter.
    pub(crate) dead_letter: Option<Offset>,
}

impl DeliveryId {
    /// The id that the same group would give the event so many offsets later.
    #[must_use]
    pub fn later(self, events: u64) -> Self {
        Self { offset: self.offset + events, ..self }
    }

    /// The error for an id that matches no unsettled delivery.
    pub fn unknown() -> ApiError {
        ApiError::new(ErrorCode::UnknownDelivery, "deliveryId is unknown or already settled")
    }
}

impl fmt::Display for DeliveryId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("d")?;
        self.instance_id.iter().try_for_each(|instance_id| instance_id.fmt(f))?;
        write!(f, "-{:x}-{:x}-{:x}-{:x}", self.log.0, self.group.0, self.epoch.0, self.offset.0)?;
        self.dead_letter.map_or(Ok(()), |offset| write!(f, "-{:x}", offset.0))
    }
}

impl FromStr for DeliveryId {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let (instance_id, rest) =
            text.strip_prefix('d').and_then(|it| it.split_once('-')).ok_or(())?;
        let mut parts = rest.splitn(5, '-');
        let mut number =
            || parts.next().map(|part| u64::from_str_radix(part, 16).map_err(drop)).transpose();
        Ok(Self {
            instance_id: (!instance_id.is_empty()).then(|| instance_id.parse()).transpose()?,
            log: LogId(number()?.ok_or(())?.try_into().map_err(drop)?),
            group: GroupId(number()?.ok_or(())?),
            epoch: Epoch(number()?.ok_or(())?.try_into().map_err(drop)?),
            offset: Offset(number()?.ok_or(())?),
            dead_letter: number()?.map(Offset),
        })
    }
}

/// One attempt to deliver an event to a subscriber.
#[derive(Clone, Debug)]
pub struct Delivery {
    /// The delivery's id, which is the same for every attempt.
    pub id: DeliveryId,
    /// The event's topic.
    pub topic: Name,
    /// The number of this attempt, counted from 1.
    pub attempt: u32,
    pub(crate) event: DeliveredEvent,
}

#[derive(Clone, Debug)]
pub(crate) enum DeliveredEvent {
    Stored(StoredEvent),
    /// A copy from the instance that owns the group.
    Relayed(DetachedEvent),
}

impl Delivery {
    /// The event's offset in its topic.
    pub fn offset(&self) -> Offset {
        self.id.offset
    }

    /// The event as it is stored.
    #[inline(always)]
    pub fn event(&self) -> Event<'_> {
        match &self.event {
            DeliveredEvent::Stored(event) => event.view(),
            DeliveredEvent::Relayed(event) => event.view(),
        }
    }

    /// The event in this broker's log, unless it came from another instance.
    pub fn stored(&self) -> Option<&StoredEvent> {
        let DeliveredEvent::Stored(event) = &self.event else { return None };
        Some(event)
    }

    /// The event as the subscriber is to get it. One that is replayed from its dead letter lacks the
    /// attributes which that has added, and is built in `replayed`.
    #[inline]
    pub fn content<'a>(&'a self, replayed: &'a mut Option<EventBuf>) -> EventRef<'a> {
        let event = self.event();
        let Some(dead_letter) = self.id.dead_letter.and(event.dead_letter) else {
            return event.content;
        };
        let Some(original) =
            event.json().get(..dead_letter.original_len as usize).map(str::to_owned)
        else {
            return event.content;
        };
        replayed.insert(EventBuf::extended(&mut Parser::default(), &(original + "}"), &[]).0).view()
    }

    /// Appends the JSON of [`Self::content`].
    #[inline]
    pub fn write_event(&self, out: &mut Vec<u8>) {
        self.content(&mut None).write_json(out);
    }
}
