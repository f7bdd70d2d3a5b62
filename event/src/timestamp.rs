//! Parses RFC 3339 times, and converts the other usual notations to that one.

use time::OffsetDateTime;
use time::format_description::well_known::{Rfc2822, Rfc3339};

/// Parses an RFC 3339 time to Unix milliseconds. Times before 1970 give zero.
pub fn parse_time(text: &str) -> Option<u64> {
    let nanoseconds = OffsetDateTime::parse(text, &Rfc3339).ok()?.unix_timestamp_nanos();
    Some((nanoseconds / 1_000_000).try_into().unwrap_or(0))
}

/// Only the notation changes: the digits and the offset stay, and their ranges are not checked.
/// A time without an offset gives `None`, since it could be any of many instants.
pub(crate) fn to_rfc3339(text: &str) -> Option<String> {
    let text = text.trim();
    of_iso_8601(text).or_else(|| of_mail_date(text))
}

/// Also accepts the variants of that standard that Java's `ZonedDateTime`, SQL and Go write.
fn of_iso_8601(text: &str) -> Option<String> {
    let text = match text.split_once('[') {
        Some((instant, region)) if region.ends_with(']') => instant,
        _ => text,
    };
    let (date, rest) = text.split_once(['T', 't', ' '])?;
    let (year, month_and_day) = date.split_at_checked(4)?;
    let [month, day] = pairs(month_and_day.strip_prefix('-').unwrap_or(month_and_day), '-')?[..]
    else {
        return None;
    };
    let is_of_clock = |it: char| it.is_ascii_digit() || matches!(it, ':' | '.' | ',');
    let (clock, zone) = rest.split_at(rest.find(|it| !is_of_clock(it))?);
    let (whole, fraction) = clock.split_at(clock.find(['.', ',']).unwrap_or(clock.len()));
    let clock = match pairs(whole, ':')?[..] {
        [hour, minute] if fraction.is_empty() => format!("{hour}:{minute}:00"),
        [hour, minute, second] => format!("{hour}:{minute}:{second}{}", fraction.replace(',', ".")),
        _ => return None,
    };
    Some(format!("{year}-{month}-{day}T{clock}{}", offset(zone.trim_start())?))
}

fn offset(zone: &str) -> Option<String> {
    if matches!(zone, "Z" | "z" | "UTC" | "GMT") {
        return Some("Z".into());
    }
    let zone = zone.strip_prefix("UTC").or(zone.strip_prefix("GMT")).unwrap_or(zone);
    // Go adds the zone's abbreviation, as in `+0100 CET`.
    let zone = zone.trim_end_matches(|it: char| it.is_ascii_uppercase()).trim_end();
    let (sign, digits) = zone.split_at_checked(1).filter(|(sign, _)| matches!(*sign, "+" | "-"))?;
    match pairs(digits, ':')?[..] {
        [hours] => Some(format!("{sign}{hours}:00")),
        [hours, minutes] => Some(format!("{sign}{hours}:{minutes}")),
        _ => None,
    }
}

/// Up to three pairs of digits, each of which may be followed by the separator.
fn pairs(mut text: &str, separator: char) -> Option<Vec<&str>> {
    let mut pairs = Vec::new();
    while !text.is_empty() {
        let (pair, rest) = text.split_at_checked(2)?;
        if pairs.len() == 3 || !pair.bytes().all(|byte| byte.is_ascii_digit()) {
            return None;
        }
        pairs.push(pair);
        text = rest.strip_prefix(separator).unwrap_or(rest);
    }
    Some(pairs)
}

/// Parses a date such as `Sat, 31 Jan 2026 09:30:00 GMT`. Other abbreviations, such as `CST`, are
/// refused because they name several zones.
fn of_mail_date(text: &str) -> Option<String> {
    let zone = offset(text.rsplit_once(' ')?.1)?;
    let time = OffsetDateTime::parse(text, &Rfc2822).ok()?;
    let (hour, minute, second) = time.to_hms();
    Some(format!("{}T{hour:02}:{minute:02}:{second:02}{zone}", time.date()))
}
