//! The events of a run. They differ only in their `id`, which is a [`Stamp`] in hexadecimal, and in
//! the `subject` that is derived from it, if they have one:
//!
//! ```text
//! {"id":"| flow 8 | sequence 16 | due, in ns 16 |","specversion":"1.0",…,"data":"xxxx…"}
//! ```
//!
//! Servers pass compact JSON on byte for byte, so a reader needs no JSON parser: it finds the
//! stamp by position, and checks the rest by comparison. Where events may be any bytes, they are just
//! the stamp and some padding.

use std::time::Duration;

use anyhow::{Context, Result};

const HEAD: &[u8] = br#"{"id":""#;
const SUBJECT: &[u8] = br#"","subject":""#;
const ATTRIBUTES: &[u8] = br#"","specversion":"1.0","source":"/load","type":"load.test","data":""#;
const END: &[u8] = br#""}"#;
const STAMP_BYTES: usize = 4 + 8 + 8;
pub(crate) const SUBJECT_BYTES: usize = 8;
/// A prime above any count of subjects, so that its multiples visit them all, in a scattered order.
const SUBJECT_STRIDE: u64 = 6_949_403_093;
const EVENT_BYTES_MIN: usize = HEAD.len() + 2 * STAMP_BYTES + ATTRIBUTES.len() + END.len();

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Stamp {
    pub flow: u32,
    /// Counts the flow's events from 0.
    pub sequence: u64,
    /// When the event should have been sent, however late it was.
    pub due: Duration,
}

impl Stamp {
    fn to_bytes(self) -> [u8; STAMP_BYTES] {
        let mut bytes = [0; STAMP_BYTES];
        bytes[..4].copy_from_slice(&self.flow.to_be_bytes());
        bytes[4..12].copy_from_slice(&self.sequence.to_be_bytes());
        bytes[12..].copy_from_slice(&(self.due.as_nanos() as u64).to_be_bytes());
        bytes
    }

    fn from_bytes(bytes: &[u8; STAMP_BYTES]) -> Option<Self> {
        Some(Self {
            flow: u32::from_be_bytes(*bytes[..4].as_array()?),
            sequence: u64::from_be_bytes(*bytes[4..12].as_array()?),
            due: Duration::from_nanos(u64::from_be_bytes(*bytes[12..].as_array()?)),
        })
    }
}

/// How an event's subject is chosen.
#[derive(Clone, Copy)]
pub(crate) enum Subjects {
    /// Each flow cycles through this many subjects.
    RoundRobin(u32),
    /// This many consecutive flows share one subject.
    ByFlow(u32),
}

pub(crate) type SubjectName = const_hex::Buffer<{ SUBJECT_BYTES / 2 }>;

pub(crate) fn subject_name(number: u32) -> SubjectName {
    SubjectName::new().const_format(&number.to_be_bytes())
}

/// Writes and recognises events of one size.
pub(crate) struct Template {
    subjects: Option<Subjects>,
    is_json: bool,
    /// Everything after the stamp and the subject.
    tail: Vec<u8>,
}

impl Template {
    pub(crate) fn new(event_bytes: usize, subjects: Option<Subjects>) -> Result<Self> {
        let bytes_min = EVENT_BYTES_MIN + subjects.map_or(0, |_| SUBJECT.len() + SUBJECT_BYTES);
        let padding = event_bytes
            .checked_sub(bytes_min)
            .with_context(|| format!("--size must be at least {bytes_min}"))?;
        Ok(Self {
            subjects,
            is_json: true,
            tail: [ATTRIBUTES, &b"x".repeat(padding), END].concat(),
        })
    }

    /// For data that is not JSON, and so does not have the subject in it.
    pub(crate) fn of_bytes(bytes: usize, subjects: Option<Subjects>) -> Result<Self> {
        let padding = bytes
            .checked_sub(STAMP_BYTES)
            .with_context(|| format!("--size must be at least {STAMP_BYTES}"))?;
        Ok(Self { subjects, is_json: false, tail: b"x".repeat(padding) })
    }

    pub(crate) fn write(&self, stamp: Stamp, output: &mut Vec<u8>) {
        if !self.is_json {
            return [&stamp.to_bytes(), &self.tail[..]]
                .into_iter()
                .for_each(|it| output.extend_from_slice(it));
        }
        let mut digits = const_hex::Buffer::<STAMP_BYTES>::new();
        output.extend_from_slice(HEAD);
        output.extend_from_slice(digits.format(&stamp.to_bytes()).as_bytes());
        if let Some(subject) = self.subject(stamp) {
            output.extend_from_slice(SUBJECT);
            output.extend_from_slice(subject.as_str().as_bytes());
        }
        output.extend_from_slice(&self.tail);
    }

    /// The stamp of `event`, or `None` if it was altered or does not come from this template.
    pub(crate) fn read(&self, event: &[u8]) -> Option<Stamp> {
        if !self.is_json {
            return Stamp::from_bytes(event.strip_suffix(self.tail.as_slice())?.as_array()?);
        }
        let middle = event.strip_prefix(HEAD)?.strip_suffix(self.tail.as_slice())?;
        let (digits, rest) = middle.split_at_checked(2 * STAMP_BYTES)?;
        let mut bytes = [0; STAMP_BYTES];
        const_hex::decode_to_slice(digits, &mut bytes).ok()?;
        Stamp::from_bytes(&bytes).filter(|stamp| match self.subject(*stamp) {
            Some(subject) => rest.strip_prefix(SUBJECT) == Some(subject.as_str().as_bytes()),
            None => rest.is_empty(),
        })
    }

    pub(crate) fn subject(&self, stamp: Stamp) -> Option<SubjectName> {
        Some(subject_name(match self.subjects? {
            Subjects::RoundRobin(count) => {
                let count = u64::from(count);
                (stamp.sequence % count * (SUBJECT_STRIDE % count) % count) as u32
            }
            Subjects::ByFlow(flows) => stamp.flow / flows,
        }))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    const STAMP: Stamp = Stamp { flow: 7, sequence: 1 << 40, due: Duration::new(86_400, 1) };

    fn event(bytes: usize, subjects: Option<u32>) -> (Template, Vec<u8>) {
        let template = Template::new(bytes, subjects.map(Subjects::RoundRobin)).unwrap();
        let mut event = Vec::new();
        template.write(STAMP, &mut event);
        (template, event)
    }

    #[test]
    fn an_event_has_the_size_asked_for_and_keeps_its_stamp() {
        for (bytes, subjects) in [(EVENT_BYTES_MIN, None), (256, Some(9)), (70_000, None)] {
            let (template, event) = event(bytes, subjects);
            assert_eq!(event.len(), bytes);
            assert_eq!(template.read(&event), Some(STAMP));
        }
        assert!(Template::new(EVENT_BYTES_MIN - 1, None).is_err());
    }

    #[test]
    fn an_event_is_a_compact_cloudevent() {
        let (_, event) = event(256, Some(9));
        let json: serde_json::Value = serde_json::from_slice(&event).unwrap();
        assert_eq!(json["specversion"], "1.0");
        for attribute in ["id", "source", "type", "subject"] {
            assert!(json[attribute].as_str().is_some_and(|value| !value.is_empty()), "{attribute}");
        }
        assert_eq!(json.to_string().len(), event.len());
    }

    #[test]
    fn every_subject_is_used_once_before_any_is_repeated() {
        for count in [1, 1000, 4096] {
            let template = Template::new(256, Some(Subjects::RoundRobin(count))).unwrap();
            let subject = |sequence| template.subject(Stamp { sequence, ..STAMP }).unwrap();
            let names: HashSet<_> =
                (0..count.into()).map(|n| subject(n).as_str().to_owned()).collect();
            assert_eq!(names.len(), count as usize);
        }
    }

    #[test]
    fn a_changed_or_missing_byte_is_noticed_wherever_it_is() {
        let (template, event) = event(256, Some(9));
        for at in 0..event.len() {
            let mut damaged = event.clone();
            damaged[at] = b'#';
            assert_eq!(template.read(&damaged), None, "changed byte {at}");
            damaged.remove(at);
            assert_eq!(template.read(&damaged), None, "removed byte {at}");
        }
    }
}
