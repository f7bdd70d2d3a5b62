//! Cards, tasks and their updates, as version 1.0 of the public A2A protocol has them.

use std::time::{Duration, UNIX_EPOCH};

use millrace_gateway::payload::{random_id, unix_ms};
use serde_json::{Value, json};

use super::tasks::{Report, State};

pub(super) fn state_name(state: State) -> &'static str {
    match state {
        State::Submitted => "TASK_STATE_SUBMITTED",
        State::Working => "TASK_STATE_WORKING",
        State::Completed => "TASK_STATE_COMPLETED",
        State::Failed => "TASK_STATE_FAILED",
        State::Cancelled => "TASK_STATE_CANCELED",
    }
}

/// `own` is the card that the agent has posted, of which only what is well formed is taken.
pub(super) fn card(agent: &str, own: &Value, url: &str, needs_token: bool) -> Value {
    let text =
        |json: &Value, name, default: &str| json[name].as_str().unwrap_or(default).to_owned();
    let skill = |skill: &Value| {
        let texts = |name| Vec::from_iter(elements(&skill[name]).filter_map(Value::as_str));
        let id = text(skill, "id", "");
        json!({"id": id, "name": text(skill, "name", &id), "description": text(skill, "description", ""), "tags": texts("tags"), "examples": texts("examples")})
    };
    let mut card = json!({
        "name": text(own, "name", agent),
        "description": text(own, "description", ""),
        "version": text(own, "version", "1"),
        "supportedInterfaces": [{"url": url, "protocolBinding": "JSONRPC", "protocolVersion": "1.0"}],
        "capabilities": {"streaming": true},
        "defaultInputModes": ["text/plain", "application/json"],
        "defaultOutputModes": ["text/plain"],
        "skills": Vec::from_iter(elements(&own["skills"]).map(skill)),
    });
    if needs_token {
        card["securitySchemes"] =
            json!({"bearer": {"httpAuthSecurityScheme": {"scheme": "Bearer"}}});
        card["securityRequirements"] = json!([{"schemes": {"bearer": {}}}]);
    }
    card
}

fn elements(json: &Value) -> impl Iterator<Item = &Value> {
    json.as_array().into_iter().flatten()
}

/// A task that came by EventMesh's routes may have none, and is then its own.
pub(super) fn context_of(report: &Report) -> &str {
    report.task.context.as_deref().unwrap_or(report.id())
}

fn status(state: State, at_ms: u64, text: Option<&str>) -> Value {
    let time = humantime::format_rfc3339_millis(UNIX_EPOCH + Duration::from_millis(at_ms));
    let mut status = json!({"state": state_name(state), "timestamp": time.to_string()});
    if let Some(text) = text {
        status["message"] =
            json!({"messageId": random_id(), "role": "ROLE_AGENT", "parts": [{"text": text}]});
    }
    status
}

fn status_of(report: &Report) -> Value {
    let reason = report.output().filter(|_| report.state() == State::Failed);
    status(report.state(), report.updated_ms(), reason)
}

fn artifact_of(report: &Report) -> Option<Value> {
    let output = report.output().filter(|_| report.state() == State::Completed)?;
    Some(json!({"artifactId": "output", "parts": [{"text": output}]}))
}

pub(super) fn task(report: &Report, with_artifacts: bool) -> Value {
    let artifacts = Vec::from_iter(with_artifacts.then(|| artifact_of(report)).flatten());
    json!({"id": report.id(), "contextId": context_of(report), "status": status_of(report), "artifacts": artifacts})
}

fn status_update(report: &Report, status: Value) -> Value {
    json!({"statusUpdate": {"taskId": report.id(), "contextId": context_of(report), "status": status}})
}

pub(super) fn progress(report: &Report, text: &str) -> Value {
    status_update(report, status(State::Working, unix_ms(), Some(text)))
}

/// What ends the stream of a task that has ended.
pub(super) fn last_updates(report: &Report) -> impl Iterator<Item = Value> {
    let update = |artifact| json!({"artifactUpdate": {"taskId": report.id(), "contextId": context_of(report), "artifact": artifact, "lastChunk": true}});
    artifact_of(report).map(update).into_iter().chain([status_update(report, status_of(report))])
}
