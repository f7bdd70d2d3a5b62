//! Reads events in log order, across topics: either all of them, or chosen ones.

use std::sync::Arc;

use crate::record::kind;
use crate::segment::{Segment, Writer};
use crate::{Corruption, Mark, Offset, Position, StoredEvent};

/// Where to find one event, even after compaction has moved it.
#[derive(Clone, Debug)]
pub struct EventAddress {
    /// The topic's key.
    pub topic: Arc<str>,
    /// The event's offset in it.
    pub offset: Offset,
    /// The end of its frame, as it was first written.
    pub position: Position,
}

/// Which events a scan reads.
#[derive(Debug)]
pub enum ScanRequest {
    /// All events after this mark, which is the end of a frame, at or beyond [`Log::retention_floor`](crate::Log::retention_floor).
    After(Mark),
    /// The events at these addresses that the log still holds. The list is in log order, and is not
    /// empty.
    Addresses(Vec<EventAddress>),
}

/// The events that one scan found: the first part of what its [`ScanRequest`] asked for.
#[derive(Debug)]
pub struct ScanResult {
    /// The events, in log order. There may be none.
    pub events: Vec<StoredEvent>,
    /// Where the scan stopped. For [`ScanRequest::Addresses`] only the position is set.
    pub end: Mark,
}

impl ScanRequest {
    /// The segment that the scan starts in. Compaction may have merged it into a later file.
    pub(crate) fn first_segment(&self) -> u32 {
        match self {
            Self::After(mark) => mark.position.segment(),
            Self::Addresses(addresses) => addresses[0].position.segment(),
        }
    }

    /// Skips everything before `segment`, where the caller knows that there is no event to read.
    pub(crate) fn skip_to(&mut self, segment: u32) {
        if let Self::After(mark) = self {
            mark.position = mark.position.max(Position::new(segment, 0));
        }
    }

    /// Reads until the frames come to `bytes_max`, or `sealed` ends. That may wait for the disk.
    pub(crate) fn read_sealed(
        &self,
        sealed: &[Arc<Segment>],
        bytes_max: usize,
    ) -> Result<ScanResult, Corruption> {
        let from =
            |segment: u32| &sealed[sealed.partition_point(|file| file.id.segment < segment)..];
        match self {
            Self::After(mark) => scan(from(self.first_segment()), *mark, bytes_max),
            Self::Addresses(addresses) => {
                let last = sealed.last().map_or(0, |file| file.id.segment);
                let sealed_count = addresses.partition_point(|it| it.position.segment() <= last);
                fetch(&addresses[..sealed_count.max(1)], bytes_max, |address| {
                    let Some(file) = from(address.position.segment()).first() else {
                        return Ok(None);
                    };
                    let run = file.index()?.runs(&address.topic, address.offset.0).next();
                    let frame_start = run.and_then(|run| run.frame_start(address.offset));
                    frame_start.map(|at| file.event(at as usize)).transpose()
                })
            }
        }
    }

    pub(crate) fn read_active(
        &self,
        writer: &Writer,
        bytes_max: usize,
    ) -> Result<ScanResult, Corruption> {
        match self {
            Self::After(mark) => scan(std::slice::from_ref(writer.segment()), *mark, bytes_max),
            Self::Addresses(addresses) => fetch(addresses, bytes_max, |address| {
                let mut runs = writer.index().runs(&address.topic);
                Ok(runs.find_map(|run| run.frame_start(address.offset)).map(|at| writer.event(at)))
            }),
        }
    }
}

/// If corruption follows some valid frames, those are returned, and the next scan reports it.
fn scan(
    segments: &[Arc<Segment>],
    after: Mark,
    bytes_max: usize,
) -> Result<ScanResult, Corruption> {
    let (mut result, mut bytes) = (ScanResult { events: Vec::new(), end: after }, 0);
    for segment in segments {
        let mut at = after.position.max(segment.position(0)).at();
        while at < segment.len() {
            if bytes >= bytes_max {
                return Ok(result);
            }
            let frame = segment.frame(at).map_err(|error| segment.corruption(at, error.problem()));
            let read = frame.and_then(|frame| {
                let is_event = kind::is_event(frame.header().kind);
                Ok((frame, is_event.then(|| segment.event(at)).transpose()?))
            });
            let (frame, event) = match read {
                Ok(read) => read,
                Err(_) if bytes > 0 => return Ok(result),
                Err(corruption) => return Err(corruption),
            };
            result.events.extend(event);
            result.end = frame.mark();
            (at, bytes) = (at + frame.bytes().len(), bytes + frame.bytes().len());
        }
    }
    Ok(result)
}

fn fetch(
    addresses: &[EventAddress],
    bytes_max: usize,
    find: impl Fn(&EventAddress) -> Result<Option<StoredEvent>, Corruption>,
) -> Result<ScanResult, Corruption> {
    let (mut result, mut bytes) = (ScanResult { events: Vec::new(), end: Mark::default() }, 0);
    for address in addresses {
        let event = find(address)?;
        bytes += event.as_ref().map_or(0, StoredEvent::stored_bytes);
        result.events.extend(event);
        result.end.position = address.position;
        if bytes >= bytes_max {
            break;
        }
    }
    Ok(result)
}
