//! The message that legacy HTTP clients publish, and its conversion to an event.

use std::borrow::Cow;

use millrace_core::{ApiError, EventBuf, Fields, Json, Name, Parser, is_login, missing};
use millrace_gateway::payload::{CONTENT_TYPE, event_of, random_id, texts};

use crate::common::{ATTRIBUTES_MAX, MESSAGE_TYPE};

/// The fields that become extension attributes with the same names.
const EXTENSION_FIELDS: [&str; 6] =
    ["bizseqno", "uniqueid", "producergroup", "ttl", "tag", "emsignature"];
/// A reply arrives with all the attributes of its request. These describe only the request, and are
/// dropped.
const NOT_INHERITED: [&str; 7] =
    ["specversion", "id", "source", "type", "time", "dataschema", CONTENT_TYPE];

pub(super) struct Message<'a> {
    topic: Cow<'a, str>,
    content: Cow<'a, str>,
    extensions: Vec<(String, String)>,
}

impl<'a> Message<'a> {
    /// Reads a message from `fields`, whose names must be in lower case. `topic` and `content` name
    /// the fields that hold the topic and the content.
    pub(super) fn parse(fields: &Fields<'a>, topic: &str, content: &str) -> Result<Self, ApiError> {
        let mut extensions = Vec::new();
        if let Some(json) = text_or_json(fields, "extfields")?.filter(|json| !json.is_empty()) {
            let mut parser = Parser::default();
            let members = parser.parse(json.as_bytes()).ok().and_then(Json::members);
            let members =
                members.ok_or_else(|| ApiError::parameter("extFields must be a JSON object"))?;
            for (index, (name, value)) in members.filter(|(_, value)| !value.is_null()).enumerate()
            {
                if index == ATTRIBUTES_MAX {
                    return Err(ApiError::parameter(
                        "extFields has more members than an event may",
                    ));
                }
                let name = name.as_str().unwrap_or_default().to_ascii_lowercase();
                if !is_login(&name) && !NOT_INHERITED.contains(&&*name) {
                    extensions.push((name, value.as_str().unwrap_or(value.raw().into()).into()));
                }
            }
        }
        for name in EXTENSION_FIELDS {
            extensions.extend(fields.filled(name)?.map(|value| (name.into(), value.into())));
        }
        let topic = fields.filled(topic)?.ok_or_else(|| missing(topic))?;
        Ok(Self { topic, content: text_or_json(fields, content)?.unwrap_or_default(), extensions })
    }

    pub(super) fn from_data(topic: &'a str, data: &'a str, id: Option<&str>) -> Self {
        let attributes =
            [(CONTENT_TYPE, "application/json")].into_iter().chain(id.map(|id| ("bizseqno", id)));
        let extensions = attributes.map(|(name, value)| (name.into(), value.into())).collect();
        Self { topic: topic.into(), content: data.into(), extensions }
    }

    pub(super) fn to_event(&self, bytes_max: usize) -> Result<(Name, EventBuf), ApiError> {
        let extensions = self.extensions.iter().map(|(name, value)| (&**name, Some(&**value)));
        let get = |wanted| extensions.clone().rfind(|(name, _)| *name == wanted)?.1;
        let id = get("bizseqno").or(get("uniqueid")).map_or_else(random_id, str::to_owned);
        let source = format!("legacy:{}", get("uniqueid").unwrap_or("eventmesh"));
        let attributes = [
            ("id", Some(&*id)),
            ("source", Some(&*source)),
            ("type", Some(MESSAGE_TYPE)),
            ("subject", Some(&*self.topic)),
        ];
        let (topic, attributes) =
            (Name::topic(&self.topic)?, attributes.into_iter().chain(extensions));
        Ok((topic, event_of(texts(attributes), self.content.as_bytes(), bytes_max)?))
    }
}

fn text_or_json<'a>(fields: &Fields<'a>, name: &str) -> Result<Option<Cow<'a, str>>, ApiError> {
    match fields.json(name) {
        Some(json) => Ok(Some(json.as_str().unwrap_or(json.raw().into()))),
        None => fields.text(name),
    }
}

/// Parses a complete CloudEvent. Its subject is its topic, unless `topic` is given.
pub(super) fn parse_cloud_event(
    json: Json<'_>,
    topic: Option<&str>,
    bytes_max: usize,
) -> Result<(Name, EventBuf), ApiError> {
    let mut event = EventBuf::new(json, bytes_max)?;
    if event.may_have_login() {
        event.remove_login(&mut Parser::default());
    }
    let topic = topic.or(event.text_attribute("subject")).ok_or_else(|| missing("subject"))?;
    Ok((Name::topic(topic)?, event))
}
