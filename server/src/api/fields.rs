//! Named values, from a query string or from a JSON object. Both are read by the same rules, so an
//! option means the same on every transport.

use std::borrow::Cow;
use std::fmt::Display;
use std::ops::RangeInclusive;
use std::str::FromStr;

use millrace_core::{Filter, Json, Name, Parser, Refusal, Topics};
use percent_encoding::percent_decode_str;
use smallvec::SmallVec;

/// The first of each name counts, `null` is absent, and names that nobody asks for are ignored.
pub(super) struct Fields<'a>(SmallVec<[(Cow<'a, str>, Field<'a>); 4]>);

enum Field<'a> {
    /// Still form-encoded.
    Query(&'a str),
    Json(Json<'a>),
}

fn decode(text: &str) -> Option<Cow<'_, str>> {
    if !text.bytes().any(|byte| matches!(byte, b'+' | b'%')) {
        return Some(text.into());
    }
    Some(percent_decode_str(&text.replace('+', " ")).decode_utf8().ok()?.into_owned().into())
}

pub(super) fn missing(name: &str) -> Refusal {
    Refusal::parameter(format!("{name} is required"))
}

impl<'a> Fields<'a> {
    pub(super) fn of_query(query: &'a str) -> Self {
        let pairs = query.split('&').map(|pair| pair.split_once('=').unwrap_or((pair, "")));
        Self(pairs.filter_map(|(name, value)| Some((decode(name)?, Field::Query(value)))).collect())
    }

    /// An empty body is an empty object.
    pub(super) fn of_body(parser: &'a mut Parser, body: &'a [u8]) -> Result<Self, Refusal> {
        if body.trim_ascii().is_empty() {
            Ok(Self(SmallVec::new()))
        } else {
            Self::of_object(parser.parse(body)?)
        }
    }

    pub(super) fn of_object(json: Json<'a>) -> Result<Self, Refusal> {
        let members =
            json.members().ok_or_else(|| Refusal::parameter("a JSON object is expected"))?;
        let present = members.filter(|(_, value)| !value.is_null());
        Ok(Self(
            present
                .filter_map(|(name, value)| Some((name.as_str()?, Field::Json(value))))
                .collect(),
        ))
    }

    pub(super) fn followed_by(mut self, more: Self) -> Self {
        self.0.extend(more.0);
        self
    }

    fn get(&self, name: &str) -> Option<&Field<'a>> {
        self.0.iter().find(|(found, _)| found == name).map(|(_, field)| field)
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.get(name).is_some()
    }

    pub(super) fn json(&self, name: &str) -> Option<Json<'a>> {
        match self.get(name)? {
            Field::Json(json) => Some(*json),
            Field::Query(_) => None,
        }
    }

    /// Any scalar, as text.
    pub(super) fn text(&self, name: &str) -> Result<Option<Cow<'a, str>>, Refusal> {
        let text = |field: &Field<'a>| match *field {
            Field::Query(text) => decode(text).ok_or("must be UTF-8 once it is decoded"),
            Field::Json(json) if json.raw().starts_with(['{', '[']) => {
                Err("must not be an object or an array")
            }
            Field::Json(json) => Ok(json.as_str().unwrap_or(json.raw().into())),
        };
        self.get(name)
            .map(text)
            .transpose()
            .map_err(|problem| Refusal::parameter(format!("{name} {problem}")))
    }

    pub(super) fn required(&self, name: &str) -> Result<Cow<'a, str>, Refusal> {
        self.text(name)?.ok_or_else(|| missing(name))
    }

    pub(super) fn topic(&self) -> Result<Name, Refusal> {
        Name::topic(&self.required("topic")?)
    }

    /// A topic or a pattern.
    pub(super) fn topics(&self) -> Result<Topics, Refusal> {
        Topics::parse(&self.required("topic")?)
    }

    pub(super) fn filter(&self) -> Result<Option<Filter>, Refusal> {
        match self.json("filter") {
            Some(json) => Filter::from_json(json).map(Some),
            None => self.text("filter")?.map(|text| Filter::parse(&text)).transpose(),
        }
    }

    pub(super) fn name(&self, name: &str) -> Result<Name, Refusal> {
        Name::new(name, &self.required(name)?)
    }

    pub(super) fn number<T: FromStr + PartialOrd + Display>(
        &self,
        name: &str,
        range: RangeInclusive<T>,
    ) -> Result<Option<T>, Refusal> {
        let refuse = || {
            Refusal::parameter(format!(
                "{name} must be a whole number from {} to {}",
                range.start(),
                range.end()
            ))
        };
        let parse = |text: Cow<'_, str>| {
            text.trim().parse().ok().filter(|number| range.contains(number)).ok_or_else(refuse)
        };
        self.text(name)?.map(parse).transpose()
    }

    /// A number that is brought into `range`, where a client loses nothing by that.
    pub(super) fn clamped(
        &self,
        name: &str,
        range: RangeInclusive<i64>,
        default: i64,
    ) -> Result<u64, Refusal> {
        let parse = |text: Cow<'_, str>| {
            text.trim()
                .parse::<i128>()
                .map_err(|_| Refusal::parameter(format!("{name} must be a whole number")))
        };
        let number = self.text(name)?.map(parse).transpose()?.unwrap_or(default.into());
        Ok(number.clamp((*range.start()).into(), (*range.end()).into()) as u64)
    }

    /// One of some words, in any letter case.
    pub(super) fn word<T: Copy>(
        &self,
        name: &str,
        words: &[(&str, T)],
    ) -> Result<Option<T>, Refusal> {
        let Some(text) = self.text(name)? else { return Ok(None) };
        match words.iter().find(|(word, _)| word.eq_ignore_ascii_case(text.trim())) {
            Some((_, value)) => Ok(Some(*value)),
            None => {
                let words: Vec<_> = words.iter().map(|(word, _)| *word).collect();
                Err(Refusal::parameter(format!("{name} must be one of {}", words.join(", "))))
            }
        }
    }

    pub(super) fn flag(&self, name: &str) -> Result<Option<bool>, Refusal> {
        self.word(name, &[("true", true), ("false", false)])
    }
}
