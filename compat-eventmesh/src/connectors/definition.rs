//! A connector's definition. An operator posts it, and the connector's worker receives it.

use std::collections::BTreeMap;

use millrace_core::{ApiError, Fields, Json, Name, Topics};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

/// The allowed fields. `owner` appears only in listings, and is accepted so that a listed row can
/// be posted again.
const FIELDS: [&str; 8] =
    ["id", "className", "mode", "topic", "clientId", "sinkClass", "config", "owner"];

#[derive(PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Definition {
    pub(super) id: String,
    class_name: Option<String>,
    mode: Option<String>,
    topic: Option<String>,
    client_id: Option<String>,
    sink_class: Option<String>,
    config: Option<BTreeMap<String, String>>,
}

impl Definition {
    pub(super) fn parse(fields: &Fields<'_>) -> Result<Self, ApiError> {
        if let Some(unknown) = fields.names().find(|name| !FIELDS.contains(name)) {
            return Err(ApiError::parameter(format!("{unknown:?} is no field of a connector")));
        }
        fields.word("mode", &[("source", ()), ("sink", ()), ("both", ())])?;
        let text = |name| Ok::<_, ApiError>(fields.filled(name)?.map(String::from));
        Ok(Self {
            id: fields.name("id")?.as_str().into(),
            class_name: text("className")?,
            mode: text("mode")?.map(|mode| mode.trim().into()),
            topic: text("topic")?,
            client_id: text("clientId")?,
            sink_class: text("sinkClass")?,
            config: fields.json("config").map(parse_config).transpose()?,
        })
    }

    /// Returns the client id and the topics that the connector's sink polls, if it has a sink.
    pub(super) fn sink(&self) -> Result<Option<(Name, Topics)>, ApiError> {
        let has_sink = self.mode.as_ref().is_some_and(|mode| !mode.eq_ignore_ascii_case("source"));
        let Some(topic) = self.topic.as_ref().filter(|_| has_sink) else { return Ok(None) };
        let client = Name::new("clientId", self.client_id.as_ref().unwrap_or(&self.id))?;
        Ok(Some((client, Topics::parse(topic)?)))
    }

    /// Returns the definition for a listing. It omits `config`, which may hold secrets.
    pub(super) fn summary(&self, owner: Option<&str>) -> Value {
        let Self { id, class_name, mode, topic, client_id, sink_class, .. } = self;
        json!({"id": id, "className": class_name, "mode": mode, "topic": topic, "clientId": client_id, "sinkClass": sink_class, "owner": owner})
    }
}

fn parse_config(json: Json<'_>) -> Result<BTreeMap<String, String>, ApiError> {
    let entry = |(name, value): (Json<'_>, Json<'_>)| {
        let scalar = || (!value.raw().starts_with(['{', '['])).then(|| value.raw().into());
        Some((name.as_str()?.into(), value.as_str().or_else(scalar)?.into()))
    };
    let config =
        json.members().and_then(|all| all.filter(|(_, it)| !it.is_null()).map(entry).collect());
    config.ok_or_else(|| ApiError::parameter("config must be an object of strings"))
}
