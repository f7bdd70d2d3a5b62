//! EventMesh's REST routes for tasks. Its two generations of clients ignore JSON members that they
//! do not know, so each response has the members of both.

use std::time::Duration;

use millrace_core::{ApiError, ErrorCode, Json, Parser, missing};
use millrace_frontend::Response;
use millrace_gateway::{Exchange, data_line};
use serde_json::{Value, json};

use super::A2aService;
use super::task::{TaskSnapshot, TaskState};
use super::tasks::gateway_id;

/// How long a request with `"sync": true` waits.
const SYNC_TIMEOUT: Duration = Duration::from_secs(10);
/// How long `mode=sync` waits, and `/wait` by default.
const WAIT_TIMEOUT: Duration = Duration::from_secs(30);
const WAIT_MS_MAX: i64 = 10 * 60 * 1000;
const LISTED_MAX: i64 = 10_000;

/// The names of the states. The first five are in the order of [`TaskState`] and are used in
/// responses. The others are accepted as aliases.
const STATES: [(&str, TaskState); 8] = [
    ("SUBMITTED", TaskState::Submitted),
    ("WORKING", TaskState::Working),
    ("COMPLETED", TaskState::Completed),
    ("FAILED", TaskState::Failed),
    ("CANCELLED", TaskState::Cancelled),
    ("PENDING", TaskState::Submitted),
    ("RUNNING", TaskState::Working),
    ("CANCELED", TaskState::Cancelled),
];

fn state_name(state: TaskState) -> &'static str {
    STATES[state as usize].0
}

fn without_nulls(mut object: Value) -> Value {
    object.as_object_mut().into_iter().for_each(|members| members.retain(|_, it| !it.is_null()));
    object
}

/// Returns the task's output as `(result, error)`, of which at most one is set.
fn split_output(snapshot: &TaskSnapshot) -> (Option<&str>, Option<&str>) {
    match snapshot.state() {
        TaskState::Failed => (None, snapshot.output()),
        _ => (snapshot.output(), None),
    }
}

fn task_json(snapshot: &TaskSnapshot) -> Value {
    let (task, (result, error)) = (&snapshot.task, split_output(snapshot));
    without_nulls(json!({
        "taskId": snapshot.id(),
        "state": state_name(snapshot.state()),
        "targetAgent": task.agent,
        "createdAt": task.created_ms,
        "updatedAt": snapshot.updated_ms(),
        "parentTaskId": task.parent,
        "contextId": task.context,
        "output": snapshot.output(),
        "result": result,
        "error": error,
    }))
}

/// The error format of the A2A port.
pub(super) fn error_response(error: ApiError) -> Response {
    let (status, code) = (error.status(), error.code.name());
    let word = match status {
        400 => "bad_request",
        401 => "unauthorized",
        403 => "forbidden",
        404 => "not_found",
        _ => code,
    };
    Response::new(status, json!({"error": word, "message": error.message, "code": code}))
        .with_error(error)
}

/// Builds an error response that includes the task's id.
fn task_error(code: ErrorCode, id: &str, message: &str) -> Response {
    let body = json!({"error": code.name(), "code": code.name(), "message": message, "taskId": id});
    Response::new(code.status(), body).with_error(ApiError::new(code, message))
}

fn not_found(exchange: &Exchange) -> Response {
    task_error(ErrorCode::NotFound, exchange.param(0), "there is no such task")
}

impl A2aService {
    pub(super) async fn health(&self, _: &Exchange) -> Result<Response, ApiError> {
        Ok(Response::ok(json!({"status": "ok", "gatewayId": gateway_id(&self.cx)})))
    }

    pub(super) async fn submit(&self, exchange: &Exchange) -> Result<Response, ApiError> {
        let (principal, mut parser) = (exchange.principal(), Parser::default());
        let fields = exchange.fields(&mut parser)?;
        let is_sync_mode = exchange.query().word("mode", &[("sync", true), ("async", false)])?;
        let timeout = match (is_sync_mode, fields.flag("sync")?) {
            (Some(true), _) => Some(WAIT_TIMEOUT),
            (None, Some(true)) => Some(SYNC_TIMEOUT),
            _ => None,
        };
        let agent = fields.required("targetAgent")?;
        let message = fields.json("message").ok_or_else(|| missing("message"))?;
        let message = Json::as_str(message).unwrap_or(message.raw().into());
        let (parent, context) = (fields.filled("parentTaskId")?, fields.filled("contextId")?);
        let pending = self.tasks.prepare(
            &self.cards,
            &principal,
            (&agent, &message),
            (parent.as_deref(), context.as_deref()),
        );
        let snapshot = self.tasks.send(&principal, pending.await?).await?;
        let Some(timeout) = timeout else {
            let body = json!({"taskId": snapshot.id(), "state": "SUBMITTED", "status": "accepted", "message": "the task is stored"});
            return Ok(Response::new(202, body));
        };
        let snapshot = self.watchers.watch(&snapshot).wait_for_end(exchange, timeout).await?;
        let (id, (data, error)) = (snapshot.id(), split_output(&snapshot));
        Ok(match snapshot.result {
            Some(_) => Response::ok(without_nulls(
                json!({"taskId": id, "state": state_name(snapshot.state()), "data": data, "error": error, "errorMessage": error}),
            )),
            None if is_sync_mode.is_some() => {
                Response::new(202, json!({"taskId": id, "state": "TIMEOUT"}))
            }
            None => task_error(
                ErrorCode::AgentTimeout,
                id,
                "the agent has not responded yet; the task goes on",
            ),
        })
    }

    pub(super) async fn list(&self, exchange: &Exchange) -> Result<Response, ApiError> {
        let query = exchange.query();
        let state =
            query.filled("state")?.map(|_| query.word("state", &STATES)).transpose()?.flatten();
        let limit = query.clamped("limit", 0..=LISTED_MAX, 100)? as usize;
        let offset = query.clamped("offset", 0..=i64::from(i32::MAX), 0)? as usize;
        let snapshots = self.tasks.list(&exchange.principal()).await?;
        let wanted =
            snapshots.iter().filter(|snapshot| state.is_none_or(|state| state == snapshot.state()));
        let row = |it: &TaskSnapshot| json!({"taskId": it.id(), "state": state_name(it.state()), "createdAt": it.task.created_ms, "targetAgent": it.task.agent});
        let rows = Vec::from_iter(wanted.skip(offset).take(limit).map(row));
        Ok(Response::ok(json!({"totalListed": rows.len(), "tasks": rows})))
    }

    pub(super) async fn get(&self, exchange: &Exchange) -> Result<Response, ApiError> {
        let snapshot = self.tasks.find(&exchange.principal(), exchange.param(0)).await?;
        Ok(snapshot
            .map_or_else(|| not_found(exchange), |snapshot| Response::ok(task_json(&snapshot))))
    }

    pub(super) async fn cancel(&self, exchange: &Exchange) -> Result<Response, ApiError> {
        let (principal, id) = (exchange.principal(), exchange.param(0));
        if let Some(snapshot) = self.tasks.find(&principal, id).await?
            && self.tasks.cancel(&principal, &snapshot).await?.is_some()
        {
            return Ok(Response::ok(json!({"taskId": id, "state": "CANCELLED"})));
        }
        Ok(task_error(ErrorCode::NotCancellable, id, "the task is unknown or has ended"))
    }

    pub(super) async fn wait(&self, exchange: &Exchange) -> Result<Response, ApiError> {
        let (query, default_ms) = (exchange.query(), WAIT_TIMEOUT.as_millis() as i64);
        let timeout =
            Duration::from_millis(query.clamped("timeout", 0..=WAIT_MS_MAX, default_ms)?);
        let Some(snapshot) = self.tasks.find(&exchange.principal(), exchange.param(0)).await?
        else {
            return Ok(not_found(exchange));
        };
        let snapshot = self.watchers.watch(&snapshot).wait_for_end(exchange, timeout).await?;
        let mut body = task_json(&snapshot);
        if snapshot.result.is_some() {
            return Ok(Response::ok(body));
        }
        body["hint"] = json!("the task has not ended; ask again, or follow its /stream");
        Ok(Response::new(if query.has("timeout") { 202 } else { 303 }, body))
    }

    pub(super) async fn stream(&self, exchange: &Exchange) -> Result<Response, ApiError> {
        let Some(snapshot) = self.tasks.find(&exchange.principal(), exchange.param(0)).await?
        else {
            return Ok(not_found(exchange));
        };
        let (watch, first) = (self.watchers.watch(&snapshot), data_line(task_json(&snapshot)));
        exchange.open_stream();
        if snapshot.result.is_some() {
            exchange.send_last(first + "event: end\ndata: {}\n\n");
            return Ok(Response::empty());
        }
        let change = |state, data: Option<&str>| {
            let state = state_name(state).to_ascii_lowercase();
            data_line(without_nulls(json!({"taskId": snapshot.id(), "state": state, "data": data})))
        };
        exchange.send(first).await?;
        let ended = watch.relay(exchange, |text| change(TaskState::Working, Some(text))).await?;
        exchange.send_last(change(ended.state(), ended.output()));
        Ok(Response::empty())
    }
}
