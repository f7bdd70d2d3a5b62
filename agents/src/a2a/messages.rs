//! The JSON forms of cards, tasks and task updates in version 1.0 of the public A2A protocol.

use std::time::{Duration, UNIX_EPOCH};

use millrace_gateway::payload::{random_id, unix_ms};
use serde_json::{Value, json};

use super::task::{TaskSnapshot, TaskState};

pub(super) fn state_name(state: TaskState) -> &'static str {
    match state {
        TaskState::Submitted => "TASK_STATE_SUBMITTED",
        TaskState::Working => "TASK_STATE_WORKING",
        TaskState::Completed => "TASK_STATE_COMPLETED",
        TaskState::Failed => "TASK_STATE_FAILED",
        TaskState::Cancelled => "TASK_STATE_CANCELED",
    }
}

/// Builds an agent's public card from the well-formed parts of the card that it has `posted`.
pub(super) fn card(agent: &str, posted: &Value, url: &str, needs_token: bool) -> Value {
    let text =
        |json: &Value, name, default: &str| json[name].as_str().unwrap_or(default).to_owned();
    let skill = |skill: &Value| {
        let texts = |name| Vec::from_iter(elements(&skill[name]).filter_map(Value::as_str));
        let id = text(skill, "id", "");
        json!({"id": id, "name": text(skill, "name", &id), "description": text(skill, "description", ""), "tags": texts("tags"), "examples": texts("examples")})
    };
    let mut card = json!({
        "name": text(posted, "name", agent),
        "description": text(posted, "description", ""),
        "version": text(posted, "version", "1"),
        "supportedInterfaces": [{"url": url, "protocolBinding": "JSONRPC", "protocolVersion": "1.0"}],
        "capabilities": {"streaming": true},
        "defaultInputModes": ["text/plain", "application/json"],
        "defaultOutputModes": ["text/plain"],
        "skills": Vec::from_iter(elements(&posted["skills"]).map(skill)),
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

/// Returns the task's context id. A task from the REST routes may have none, and then uses its own
/// id.
pub(super) fn context_id(snapshot: &TaskSnapshot) -> &str {
    snapshot.task.context.as_deref().unwrap_or(snapshot.id())
}

fn status(state: TaskState, at_ms: u64, text: Option<&str>) -> Value {
    let time = humantime::format_rfc3339_millis(UNIX_EPOCH + Duration::from_millis(at_ms));
    let mut status = json!({"state": state_name(state), "timestamp": time.to_string()});
    if let Some(text) = text {
        status["message"] =
            json!({"messageId": random_id(), "role": "ROLE_AGENT", "parts": [{"text": text}]});
    }
    status
}

fn current_status(snapshot: &TaskSnapshot) -> Value {
    let reason = snapshot.output().filter(|_| snapshot.state() == TaskState::Failed);
    status(snapshot.state(), snapshot.updated_ms(), reason)
}

fn output_artifact(snapshot: &TaskSnapshot) -> Option<Value> {
    let output = snapshot.output().filter(|_| snapshot.state() == TaskState::Completed)?;
    Some(json!({"artifactId": "output", "parts": [{"text": output}]}))
}

pub(super) fn task(snapshot: &TaskSnapshot, with_artifacts: bool) -> Value {
    let artifacts = Vec::from_iter(with_artifacts.then(|| output_artifact(snapshot)).flatten());
    json!({"id": snapshot.id(), "contextId": context_id(snapshot), "status": current_status(snapshot), "artifacts": artifacts})
}

fn status_update(snapshot: &TaskSnapshot, status: Value) -> Value {
    json!({"statusUpdate": {"taskId": snapshot.id(), "contextId": context_id(snapshot), "status": status}})
}

pub(super) fn progress(snapshot: &TaskSnapshot, text: &str) -> Value {
    status_update(snapshot, status(TaskState::Working, unix_ms(), Some(text)))
}

/// Returns the final updates of an ended task's stream: its artifact, if any, and its status.
pub(super) fn last_updates(snapshot: &TaskSnapshot) -> impl Iterator<Item = Value> {
    let update = |artifact| json!({"artifactUpdate": {"taskId": snapshot.id(), "contextId": context_id(snapshot), "artifact": artifact, "lastChunk": true}});
    output_artifact(snapshot)
        .map(update)
        .into_iter()
        .chain([status_update(snapshot, current_status(snapshot))])
}
