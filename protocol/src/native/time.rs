//! The `time` attribute as a number, for the notation that the number gives back digit for digit.

use std::io::Write;

use time::OffsetDateTime;
use time::format_description::well_known::Rfc3339;

use super::wire::Malformed;

/// The length of `2026-01-31T09:30:00`.
const SECOND_BYTES: usize = 19;

/// A time in UTC, as in `2026-01-31T09:30:00.250Z`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Time {
    /// The time since 1970, in units of its last digit.
    pub ticks: u64,
    /// How many digits follow the seconds, up to nine.
    pub digits: u32,
}

/// Converts times to and from text. It remembers the last second, which most events have again.
#[derive(Debug, Default)]
pub(super) struct TimeText {
    second: u64,
    /// Begins with that second, unless it is empty.
    text: Vec<u8>,
}

impl TimeText {
    /// Returns `None` unless [`Self::write`] would give the same text back.
    #[inline]
    pub(super) fn parse(&mut self, text: &str) -> Option<Time> {
        let (second, rest) = text.as_bytes().split_at_checked(SECOND_BYTES)?;
        let fraction = match rest {
            b"Z" => &[],
            [b'.', fraction @ .., b'Z'] if (1..=9).contains(&fraction.len()) => fraction,
            _ => return None,
        };
        if !self.text.starts_with(second) {
            self.set_second(
                OffsetDateTime::parse(text, &Rfc3339).ok()?.unix_timestamp().try_into().ok()?,
            )?;
            // A leap second, or a separator other than `T`, would come back changed.
            self.text.starts_with(second).then_some(())?;
        }
        let add_digit = |ticks: u64, digit: &u8| {
            ticks.checked_mul(10)?.checked_add(char::from(*digit).to_digit(10)?.into())
        };
        Some(Time {
            ticks: fraction.iter().try_fold(self.second, add_digit)?,
            digits: fraction.len() as u32,
        })
    }

    #[inline]
    pub(super) fn write(&mut self, Time { ticks, digits }: Time) -> Result<&str, Malformed> {
        const OUT_OF_RANGE: Malformed =
            Malformed("a time is past the year 9999, or has more than nine digits");
        let unit = (digits <= 9).then(|| 10_u64.pow(digits)).ok_or(OUT_OF_RANGE)?;
        if ticks / unit != self.second || self.text.is_empty() {
            self.set_second(ticks / unit).ok_or(OUT_OF_RANGE)?;
        }
        self.text.truncate(SECOND_BYTES);
        if digits > 0 {
            // The leading 1 keeps the fraction's zeros, and then makes way for the point.
            self.text.extend_from_slice(itoa::Buffer::new().format(unit + ticks % unit).as_bytes());
            self.text[SECOND_BYTES] = b'.';
        }
        self.text.push(b'Z');
        super::wire::to_text(&self.text)
    }

    #[cold]
    fn set_second(&mut self, second: u64) -> Option<()> {
        let time = OffsetDateTime::from_unix_timestamp(second.try_into().ok()?)
            .ok()
            .filter(|it| it.year() <= 9999)?;
        let ((year, month, day), (hour, minute, seconds)) =
            (time.to_calendar_date(), time.to_hms());
        self.second = second;
        self.text.clear();
        write!(self.text, "{year}-{:02}-{day:02}T{hour:02}:{minute:02}:{seconds:02}", month as u8)
            .ok()
    }
}
