//! EventMesh's routes for tasks. Its two generations of clients ignore members that they do not know,
//! so each answer has those of both.

use std::time::Duration;

use millrace_core::{ApiError, ErrorCode, Json, Parser, missing};
use millrace_frontend::Response;
use millrace_gateway::{Exchange, data_line};
use serde_json::{Value, json};

use super::A2aService;
use super::tasks::{Report, State};

/// How long `sync` waits, and how long `mode=sync` and `/wait` do.
const SYNC_PATIENCE: Duration = Duration::from_secs(10);
const MODE_PATIENCE: Duration = Duration::from_secs(30);
const WAIT_MS_MAX: i64 = 10 * 60 * 1000;
const LISTED_MAX: i64 = 10_000;

/// The first name of each is the one in answers.
const STATES: [(&str, State); 8] = [
    ("SUBMITTED", State::Submitted),
    ("WORKING", State::Working),
    ("COMPLETED", State::Completed),
    ("FAILED", State::Failed),
    ("CANCELLED", State::Cancelled),
    ("PENDING", State::Submitted),
    ("RUNNING", State::Working),
    ("CANCELED", State::Cancelled),
];

fn name_of(state: State) -> &'static str {
    STATES[state as usize].0
}

fn without_nulls(mut object: Value) -> Value {
    object.as_object_mut().into_iter().for_each(|members| members.retain(|_, it| !it.is_null()));
    object
}

/// Its output as a result, and as an error.
fn outcome_of(report: &Report) -> (Option<&str>, Option<&str>) {
    match report.state() {
        State::Failed => (None, report.output()),
        _ => (report.output(), None),
    }
}

fn snapshot(report: &Report) -> Value {
    let (task, (result, error)) = (&report.task, outcome_of(report));
    without_nulls(json!({
        "taskId": report.id(),
        "state": name_of(report.state()),
        "targetAgent": task.agent,
        "createdAt": task.created_ms,
        "updatedAt": report.updated_ms(),
        "parentTaskId": task.parent,
        "contextId": task.context,
        "output": report.output(),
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

/// An error that names its task.
fn refuse(code: ErrorCode, id: &str, message: &str) -> Response {
    let body = json!({"error": code.name(), "code": code.name(), "message": message, "taskId": id});
    Response::new(code.status(), body).with_error(ApiError::new(code, message))
}

fn not_found(exchange: &Exchange) -> Response {
    refuse(ErrorCode::NotFound, exchange.param(0), "there is no such task")
}

impl A2aService {
    pub(crate) async fn health(&self, _: &Exchange) -> Result<Response, ApiError> {
        Ok(Response::ok(json!({"status": "ok", "gatewayId": self.id()})))
    }

    pub(crate) async fn submit(&self, exchange: &Exchange) -> Result<Response, ApiError> {
        let (principal, mut parser) = (exchange.principal(), Parser::default());
        let fields = exchange.fields(&mut parser)?;
        let is_sync_mode = exchange.query().word("mode", &[("sync", true), ("async", false)])?;
        let patience = match (is_sync_mode, fields.flag("sync")?) {
            (Some(true), _) => Some(MODE_PATIENCE),
            (None, Some(true)) => Some(SYNC_PATIENCE),
            _ => None,
        };
        let agent = fields.required("targetAgent")?;
        let message = fields.json("message").ok_or_else(|| missing("message"))?;
        let message = Json::as_str(message).unwrap_or(message.raw().into());
        let (parent, context) = (fields.filled("parentTaskId")?, fields.filled("contextId")?);
        let order =
            self.prepare(&principal, (&agent, &message), (parent.as_deref(), context.as_deref()));
        let report = self.send(&principal, order.await?).await?;
        let Some(patience) = patience else {
            let body = json!({"taskId": report.id(), "state": "SUBMITTED", "status": "accepted", "message": "the task is stored"});
            return Ok(Response::new(202, body));
        };
        let report = self.watch(&report).end_within(exchange, patience).await?;
        let (id, (data, error)) = (report.id(), outcome_of(&report));
        Ok(match report.ending {
            Some(_) => Response::ok(without_nulls(
                json!({"taskId": id, "state": name_of(report.state()), "data": data, "error": error, "errorMessage": error}),
            )),
            None if is_sync_mode.is_some() => {
                Response::new(202, json!({"taskId": id, "state": "TIMEOUT"}))
            }
            None => refuse(
                ErrorCode::AgentTimeout,
                id,
                "the agent has not responded yet; the task goes on",
            ),
        })
    }

    pub(crate) async fn list(&self, exchange: &Exchange) -> Result<Response, ApiError> {
        let query = exchange.query();
        let state =
            query.filled("state")?.map(|_| query.word("state", &STATES)).transpose()?.flatten();
        let limit = query.clamped("limit", 0..=LISTED_MAX, 100)? as usize;
        let offset = query.clamped("offset", 0..=i64::from(i32::MAX), 0)? as usize;
        let reports = self.all(&exchange.principal()).await?;
        let wanted =
            reports.iter().filter(|report| state.is_none_or(|state| state == report.state()));
        let row = |it: &Report| json!({"taskId": it.id(), "state": name_of(it.state()), "createdAt": it.task.created_ms, "targetAgent": it.task.agent});
        let rows = Vec::from_iter(wanted.skip(offset).take(limit).map(row));
        Ok(Response::ok(json!({"totalListed": rows.len(), "tasks": rows})))
    }

    pub(crate) async fn get(&self, exchange: &Exchange) -> Result<Response, ApiError> {
        let report = self.find(&exchange.principal(), exchange.param(0)).await?;
        Ok(report.map_or_else(|| not_found(exchange), |report| Response::ok(snapshot(&report))))
    }

    pub(crate) async fn cancel(&self, exchange: &Exchange) -> Result<Response, ApiError> {
        let (principal, id) = (exchange.principal(), exchange.param(0));
        if let Some(report) = self.find(&principal, id).await?
            && self.call_off(&principal, &report).await?.is_some()
        {
            return Ok(Response::ok(json!({"taskId": id, "state": "CANCELLED"})));
        }
        Ok(refuse(ErrorCode::NotCancellable, id, "the task is unknown or has ended"))
    }

    pub(crate) async fn wait(&self, exchange: &Exchange) -> Result<Response, ApiError> {
        let (query, default_ms) = (exchange.query(), MODE_PATIENCE.as_millis() as i64);
        let patience =
            Duration::from_millis(query.clamped("timeout", 0..=WAIT_MS_MAX, default_ms)?);
        let Some(report) = self.find(&exchange.principal(), exchange.param(0)).await? else {
            return Ok(not_found(exchange));
        };
        let report = self.watch(&report).end_within(exchange, patience).await?;
        let mut body = snapshot(&report);
        if report.ending.is_some() {
            return Ok(Response::ok(body));
        }
        body["hint"] = json!("the task has not ended; ask again, or follow its /stream");
        Ok(Response::new(if query.has("timeout") { 202 } else { 303 }, body))
    }

    pub(crate) async fn stream(&self, exchange: &Exchange) -> Result<Response, ApiError> {
        let Some(report) = self.find(&exchange.principal(), exchange.param(0)).await? else {
            return Ok(not_found(exchange));
        };
        let (watch, first) = (self.watch(&report), data_line(snapshot(&report)));
        exchange.open_stream();
        if report.ending.is_some() {
            exchange.send_last(first + "event: end\ndata: {}\n\n");
            return Ok(Response::empty());
        }
        let change = |state, data: Option<&str>| {
            let state = name_of(state).to_ascii_lowercase();
            data_line(without_nulls(json!({"taskId": report.id(), "state": state, "data": data})))
        };
        exchange.send(first).await?;
        let ended = watch.relay(exchange, |text| change(State::Working, Some(text))).await?;
        exchange.send_last(change(ended.state(), ended.output()));
        Ok(Response::empty())
    }
}
