//! Named values, from a query string or from a JSON object. Both are read by the same rules, so an
//! option means the same on every transport.

use std::borrow::Cow;
use std::cell::RefCell;
use std::fmt::Display;
use std::hash::BuildHasher;
use std::ops::RangeInclusive;
use std::str::FromStr;

use percent_encoding::percent_decode_str;
use smallvec::SmallVec;

use foldhash::fast::FixedState;

use crate::{ApiError, Filter, Json, Name, Parser, Topics};

/// A request's named values. The first of a repeated name wins, and `null` counts as absent.
pub struct Fields<'a>(SmallVec<[(Cow<'a, str>, Field<'a>); 4]>);

enum Field<'a> {
    /// A value that is still form-encoded.
    Query(&'a str),
    Json(Json<'a>),
}

fn decode(text: &str) -> Option<Cow<'_, str>> {
    if !text.bytes().any(|byte| matches!(byte, b'+' | b'%')) {
        return Some(text.into());
    }
    Some(percent_decode_str(&text.replace('+', " ")).decode_utf8().ok()?.into_owned().into())
}

/// The error for a required field that is absent.
pub fn missing(name: &str) -> ApiError {
    ApiError::parameter(format!("{name} is required"))
}

impl<'a> Fields<'a> {
    /// The fields of a query string or of a form.
    pub fn of_query(query: &'a str) -> Self {
        let pairs = query.split('&').map(|pair| pair.split_once('=').unwrap_or((pair, "")));
        Self(pairs.filter_map(|(name, value)| Some((decode(name)?, Field::Query(value)))).collect())
    }

    /// The fields of a JSON body. An empty body counts as an empty object.
    pub fn of_body(parser: &'a mut Parser, body: &'a [u8]) -> Result<Self, ApiError> {
        if body.trim_ascii().is_empty() {
            Ok(Self(SmallVec::new()))
        } else {
            Self::of_object(parser.parse(body)?)
        }
    }

    /// The members of an object.
    pub fn of_object(json: Json<'a>) -> Result<Self, ApiError> {
        let members =
            json.members().ok_or_else(|| ApiError::parameter("a JSON object is expected"))?;
        let present = members.filter(|(_, value)| !value.is_null());
        Ok(Self(
            present
                .filter_map(|(name, value)| Some((name.as_str()?, Field::Json(value))))
                .collect(),
        ))
    }

    /// Appends `more`, whose fields count only where these have none of the same name.
    pub fn followed_by(mut self, more: Self) -> Self {
        self.0.extend(more.0);
        self
    }

    fn get(&self, name: &str) -> Option<&Field<'a>> {
        self.0.iter().find(|(found, _)| found == name).map(|(_, field)| field)
    }

    /// Whether the field is present.
    pub fn has(&self, name: &str) -> bool {
        self.get(name).is_some()
    }

    /// Whether the field is present more than once, with different values.
    pub fn has_two_values(&self, name: &str) -> bool {
        let text = |field: &Field<'a>| match field {
            Field::Query(text) => decode(text),
            Field::Json(json) => Some(json.raw().trim_matches('"').into()),
        };
        let mut all = self.0.iter().filter(|(found, _)| found == name).map(|(_, field)| field);
        all.next().is_some_and(|first| all.any(|other| text(other) != text(first)))
    }

    /// A field's JSON, or `None` if it is absent or from a query.
    pub fn json(&self, name: &str) -> Option<Json<'a>> {
        match self.get(name)? {
            Field::Json(json) => Some(*json),
            Field::Query(_) => None,
        }
    }

    /// Reads any scalar as text.
    pub fn text(&self, name: &str) -> Result<Option<Cow<'a, str>>, ApiError> {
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
            .map_err(|problem| ApiError::parameter(format!("{name} {problem}")))
    }

    /// Reads a required scalar as text.
    pub fn required(&self, name: &str) -> Result<Cow<'a, str>, ApiError> {
        self.text(name)?.ok_or_else(|| missing(name))
    }

    /// Reads a scalar as text, and treats an empty one as absent.
    pub fn filled(&self, name: &str) -> Result<Option<Cow<'a, str>>, ApiError> {
        Ok(self.text(name)?.filter(|text| !text.is_empty()))
    }

    /// Reads the elements of an array. An absent array has none.
    pub fn elements(&self, name: &str) -> Result<Vec<Json<'a>>, ApiError> {
        let refuse = || ApiError::parameter(format!("{name} must be an array"));
        let elements =
            self.json(name).map(|json| json.elements().ok_or_else(refuse)).transpose()?;
        Ok(elements.into_iter().flatten().collect())
    }

    /// Like [`Self::elements`], for an array of strings.
    pub fn texts(&self, name: &str) -> Result<Vec<Cow<'a, str>>, ApiError> {
        let refuse = || ApiError::parameter(format!("{name} must be an array of strings"));
        self.elements(name)?.into_iter().map(|json| json.as_str().ok_or_else(refuse)).collect()
    }

    /// Reads an array of strings, or a text with commas between its items. In that, white space around an item
    /// does not count, and `\,` is a comma within an item. Returns whether the field is present.
    pub fn list(&self, name: &str, mut item: impl FnMut(&str)) -> Result<bool, ApiError> {
        if let Some(elements) = self.json(name).and_then(Json::elements) {
            let refuse = || ApiError::parameter(format!("{name} must be an array of strings"));
            for json in elements {
                item(&json.as_str().ok_or_else(refuse)?);
            }
            return Ok(true);
        }
        let Some(text) = self.text(name)? else { return Ok(false) };
        let mut is_escaped = false;
        let ends_item = |char| {
            let is_plain = !std::mem::replace(&mut is_escaped, false);
            is_escaped = is_plain && char == '\\';
            is_plain && char == ','
        };
        text.split(ends_item)
            .map(str::trim)
            .filter(|text| !text.is_empty())
            .for_each(|text| item(&text.replace("\\,", ",")));
        Ok(true)
    }

    /// Reads the members of an object. An absent object has none.
    pub fn object(&self, name: &str) -> Result<Self, ApiError> {
        let members = self.json(name).map_or(Ok(Self(SmallVec::new())), Self::of_object);
        members.map_err(|_| ApiError::parameter(format!("{name} must be an object")))
    }

    /// Every name, in order.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|(name, _)| &**name)
    }

    /// Converts every name to lower case.
    #[must_use]
    pub fn in_lower_case(self) -> Self {
        Self(self.0.into_iter().map(|(name, it)| (name.to_ascii_lowercase().into(), it)).collect())
    }

    /// Reads the field `topic` as one topic.
    pub fn topic(&self) -> Result<Name, ApiError> {
        // Most requests name a topic that a recent one had, and then need no check and no allocation.
        thread_local!(static RECENT: RefCell<[Option<Name>; 64]> = const { RefCell::new([const { None }; _]) });
        let text = self.required("topic")?;
        RECENT.with_borrow_mut(|recent| {
            let index = FixedState::default().hash_one(&text) as usize % recent.len();
            match &mut recent[index] {
                Some(name) if **name.key() == *text => Ok(name.clone()),
                other => Ok(other.insert(Name::topic(&text)?).clone()),
            }
        })
    }

    /// Reads the field `topic` as a topic or a pattern.
    pub fn topics(&self) -> Result<Topics, ApiError> {
        Topics::parse(&self.required("topic")?)
    }

    /// Compiles the field `filter`.
    pub fn filter(&self) -> Result<Option<Filter>, ApiError> {
        match self.json("filter") {
            Some(json) => Filter::from_json(json).map(Some),
            None => self.text("filter")?.map(|text| Filter::from_text(&text)).transpose(),
        }
    }

    /// Reads a required name.
    pub fn name(&self, name: &str) -> Result<Name, ApiError> {
        Name::new(name, &self.required(name)?)
    }

    /// Reads a number, and refuses it if it is outside `range`.
    pub fn number<T: FromStr + PartialOrd + Display>(
        &self,
        name: &str,
        range: RangeInclusive<T>,
    ) -> Result<Option<T>, ApiError> {
        let refuse = || {
            ApiError::parameter(format!(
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

    /// Reads a number and clamps it to `range`. This is for fields where clamping does the client
    /// no harm.
    pub fn clamped(
        &self,
        name: &str,
        range: RangeInclusive<i64>,
        default: i64,
    ) -> Result<u64, ApiError> {
        let parse = |text: Cow<'_, str>| {
            text.trim()
                .parse::<i128>()
                .map_err(|_| ApiError::parameter(format!("{name} must be a whole number")))
        };
        let number = self.text(name)?.map(parse).transpose()?.unwrap_or(default.into());
        Ok(number.clamp((*range.start()).into(), (*range.end()).into()) as u64)
    }

    /// Reads one of `words`, in any letter case.
    pub fn word<T: Copy>(&self, name: &str, words: &[(&str, T)]) -> Result<Option<T>, ApiError> {
        let Some(text) = self.text(name)? else { return Ok(None) };
        match words.iter().find(|(word, _)| word.eq_ignore_ascii_case(text.trim())) {
            Some((_, value)) => Ok(Some(*value)),
            None => {
                let words: Vec<_> = words.iter().map(|(word, _)| *word).collect();
                Err(ApiError::parameter(format!("{name} must be one of {}", words.join(", "))))
            }
        }
    }

    /// Reads `true` or `false`.
    pub fn flag(&self, name: &str) -> Result<Option<bool>, ApiError> {
        self.word(name, &[("true", true), ("false", false)])
    }
}
