//! Refuses the fields that a route or message does not have. A misspelt option would otherwise be
//! ignored, and the request would do more than was meant. The known fields are those in the API's
//! descriptions.

use millrace_core::{ApiError, Fields};
use serde_json::Value;

/// The most unknown fields in one request. Each costs a search for the nearest known one.
const FIELDS_MAX: usize = 256;
/// A longer name is cut to this length in an error, and is near no known one.
const NAME_CHARS_MAX: usize = 64;

/// Where `EventSource` polyfills put the cursor, since they cannot set `Last-Event-ID` across origins.
pub(super) const LAST_EVENT_ID: [&str; 6] = [
    "lastEventId",
    "lastEventID",
    "last_event_id",
    "Last-Event-ID",
    "last-event-id",
    "evs_last_event_id",
];

/// What libraries, caches and links add to the URL of a `GET`. These are ignored, as is a name that
/// has no letter or that begins with one of [`IGNORED_PREFIXES`].
const IGNORED_IN_READS: [&str; 20] = [
    "cachebust",
    "cachebuster",
    "cb",
    "fbclid",
    "gclid",
    "msclkid",
    "ngsw-bypass",
    "nocache",
    "padding",
    "preventCache",
    "r",
    "rand",
    "random",
    "rnd",
    "t",
    "timestamp",
    "ts",
    "v",
    "dojo.preventCache",
    "request.preventCache",
];
const IGNORED_PREFIXES: [&str; 3] = ["_", "evs_", "utm_"];

/// Which unknown fields are refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Strictness {
    /// Refuses every unknown field.
    Strict,
    /// Refuses only what looks like a mistake, because EventMesh's clients send fields that mean
    /// nothing here.
    Lenient,
}

/// The fields of one route or message.
pub(super) struct KnownFields {
    query: Vec<&'static str>,
    body: Vec<&'static str>,
    strictness: Strictness,
}

impl KnownFields {
    /// `operation` is a part of `openapi`.
    pub(super) fn of_route(
        openapi: &'static Value,
        operation: &'static Value,
        strictness: Strictness,
    ) -> Self {
        let parameters = operation["parameters"].as_array().into_iter().flatten();
        let in_query = parameters.map(|it| resolve(openapi, it)).filter(|it| it["in"] == "query");
        let query = in_query.filter_map(|it| it["name"].as_str()).collect();
        let body = &resolve(openapi, &operation["requestBody"])["content"]["application/json"];
        Self { query, body: properties(openapi, &body["schema"]), strictness }
    }

    /// `payload` is a part of `asyncapi`.
    pub(super) fn of_message(
        asyncapi: &'static Value,
        payload: &'static Value,
        strictness: Strictness,
    ) -> Self {
        Self { query: Vec::new(), body: properties(asyncapi, payload), strictness }
    }

    /// Accepts each field in the query as well as in the body.
    pub(super) fn in_either_place(mut self) -> Self {
        self.query.append(&mut self.body);
        Self { body: self.query.clone(), ..self }
    }

    /// Whether its body is an object with fields of its own, and not an event or a document.
    pub(super) fn has_body_fields(&self) -> bool {
        !self.body.is_empty() && !self.body.contains(&"specversion")
    }

    pub(super) fn check_query(&self, query: &Fields<'_>, is_read: bool) -> Result<(), ApiError> {
        // A route without options accepts whatever a probe or a scraper adds.
        if self.query.is_empty() && (is_read || !self.has_body_fields()) {
            return Ok(());
        }
        let is_ignored = |name: &str| {
            matches!(name, "" | "access_token") || (is_read && is_ignored_in_reads(name))
        };
        let elsewhere = if self.has_body_fields() { &self.body[..] } else { &[] };
        self.check(query, &self.query, (elsewhere, "body"), is_ignored)
    }

    pub(super) fn check_body(&self, body: &Fields<'_>) -> Result<(), ApiError> {
        self.check(body, &self.body, (&self.query, "query"), |_| false)
    }

    /// Refuses a field that has two values. A lenient route takes the first, as EventMesh does.
    pub(super) fn check_repeats(&self, fields: &Fields<'_>) -> Result<(), ApiError> {
        let mut known =
            self.query.iter().chain(&self.body).filter(|_| self.strictness == Strictness::Strict);
        match known.find(|name| fields.has_two_values(name)) {
            Some(name) => {
                Err(ApiError::parameter(format!("{name} is given twice, and is no list")))
            }
            None => Ok(()),
        }
    }

    fn check(
        &self,
        fields: &Fields<'_>,
        known: &[&str],
        (elsewhere, place): (&[&str], &str),
        is_ignored: impl Fn(&str) -> bool,
    ) -> Result<(), ApiError> {
        self.check_repeats(fields)?;
        let unknown = fields.names().filter(|name| !known.contains(name) && !is_ignored(name));
        for (count, name) in unknown.enumerate() {
            if count == FIELDS_MAX {
                return Err(ApiError::parameter(format!(
                    "there are over {FIELDS_MAX} unknown fields"
                )));
            }
            if elsewhere.contains(&name) {
                return Err(ApiError::parameter(format!("{name} must be in the {place}")));
            }
            let name = String::from_iter(name.chars().take(NAME_CHARS_MAX));
            let is_meant = |known: &&&str| !fields.has(known) && is_near(&name, known);
            let nearest = match (known.iter().find(is_meant), self.strictness) {
                (Some(meant), _) => Some(meant),
                (None, Strictness::Lenient) if !would_narrow(&name, fields, known) => continue,
                (None, _) => known.iter().chain(elsewhere).max_by(|one, other| {
                    let likeness =
                        |known| strsim::jaro_winkler(&normalize(&name), &normalize(known));
                    likeness(one).total_cmp(&likeness(other))
                }),
            };
            let nearest = nearest.map(|it| format!("; the nearest is {it}")).unwrap_or_default();
            return Err(ApiError::parameter(format!("{name:?} is not a known field{nearest}")));
        }
        Ok(())
    }
}

/// Whether a name that EventMesh's clients do not send here was meant to choose among events or topics.
fn would_narrow(name: &str, fields: &Fields<'_>, known: &[&str]) -> bool {
    let lacks_topic = known.contains(&"topic") && !fields.has("topic");
    (name == "subject" && known.contains(&"filter"))
        || (lacks_topic
            && (["pattern", "subscriptionId"].contains(&name) || normalize(name).contains("topic")))
}

fn is_ignored_in_reads(name: &str) -> bool {
    !name.contains(char::is_alphabetic)
        || LAST_EVENT_ID.contains(&name)
        || IGNORED_IN_READS.iter().any(|ignored| ignored.eq_ignore_ascii_case(name))
        || IGNORED_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
}

/// Removes the differences between spellings such as `max_in_flight` and `maxInFlight`.
fn normalize(name: &str) -> String {
    name.chars().filter(|it| it.is_alphanumeric()).flat_map(char::to_lowercase).collect()
}

/// Whether `name` is `known` in another style, with one typo, or with two typos in a long name.
fn is_near(name: &str, known: &str) -> bool {
    let edits_max = match known.len() {
        ..3 => 0,
        3..7 => 1,
        _ => 2,
    };
    let (name, known) = (normalize(name), normalize(known));
    name.len().abs_diff(known.len()) <= edits_max
        && strsim::osa_distance(&name, &known) <= edits_max
}

fn resolve(root: &'static Value, part: &'static Value) -> &'static Value {
    let Some(reference) = part["$ref"].as_str() else { return part };
    resolve(root, root.pointer(&reference[1..]).expect("a test has followed every reference"))
}

fn properties(root: &'static Value, schema: &'static Value) -> Vec<&'static str> {
    let schema = resolve(root, schema);
    let own = schema["properties"].as_object().into_iter().flat_map(|it| it.keys());
    let parts = ["allOf", "anyOf", "oneOf"].into_iter().filter_map(|it| schema[it].as_array());
    own.map(String::as_str).chain(parts.flatten().flat_map(|it| properties(root, it))).collect()
}
