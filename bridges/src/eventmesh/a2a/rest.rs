//! EventMesh's routes for tasks. Its two generations of clients ignore members that they do not know,
//! so each answer has those of both.

use std::time::Duration;

use millrace_core::{Json, Parser, missing};
use serde_json::{Value, json};

use super::Gateway;
use super::tasks::{Report, State};
use crate::eventmesh::visit::{Visit, data_line};
use crate::eventmesh::{Dialect, Failure, Response};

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

/// A refusal that names its task.
fn refuse(status: u16, code: &'static str, id: &str, message: &str) -> Response {
    let body = json!({"error": code, "code": code, "message": message, "taskId": id});
    let refusal = Dialect::Gateway.refuse(Failure::new(status, code, message));
    Response { body: body.to_string().into(), ..refusal }
}

fn not_found(visit: &Visit) -> Response {
    refuse(404, "not_found", visit.param(0), "there is no such task")
}

impl Gateway {
    pub(crate) async fn health(&self, _: &Visit) -> Result<Response, Failure> {
        Ok(Response::ok(json!({"status": "ok", "gatewayId": self.id()})))
    }

    pub(crate) async fn submit(&self, visit: &Visit) -> Result<Response, Failure> {
        let (visitor, mut parser) = (visit.visitor(), Parser::default());
        let fields = visit.fields(&mut parser)?;
        let is_sync_mode = visit.query().word("mode", &[("sync", true), ("async", false)])?;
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
            self.prepare(&visitor, (&agent, &message), (parent.as_deref(), context.as_deref()));
        let report = self.send(&visitor, order.await?).await?;
        let Some(patience) = patience else {
            let body = json!({"taskId": report.id(), "state": "SUBMITTED", "status": "accepted", "message": "the task is stored"});
            return Ok(Response::new(202, body));
        };
        let report = self.watch(&report).end_within(visit, patience).await?;
        let (id, (data, error)) = (report.id(), outcome_of(&report));
        Ok(match report.ending {
            Some(_) => Response::ok(without_nulls(
                json!({"taskId": id, "state": name_of(report.state()), "data": data, "error": error, "errorMessage": error}),
            )),
            None if is_sync_mode.is_some() => {
                Response::new(202, json!({"taskId": id, "state": "TIMEOUT"}))
            }
            None => refuse(504, "timeout", id, "the agent has not responded yet; the task goes on"),
        })
    }

    pub(crate) async fn list(&self, visit: &Visit) -> Result<Response, Failure> {
        let query = visit.query();
        let state =
            query.filled("state")?.map(|_| query.word("state", &STATES)).transpose()?.flatten();
        let limit = query.clamped("limit", 0..=LISTED_MAX, 100)? as usize;
        let offset = query.clamped("offset", 0..=i64::from(i32::MAX), 0)? as usize;
        let reports = self.all(&visit.visitor()).await?;
        let wanted =
            reports.iter().filter(|report| state.is_none_or(|state| state == report.state()));
        let row = |it: &Report| json!({"taskId": it.id(), "state": name_of(it.state()), "createdAt": it.task.created_ms, "targetAgent": it.task.agent});
        let rows = Vec::from_iter(wanted.skip(offset).take(limit).map(row));
        Ok(Response::ok(json!({"totalListed": rows.len(), "tasks": rows})))
    }

    pub(crate) async fn get(&self, visit: &Visit) -> Result<Response, Failure> {
        let report = self.find(&visit.visitor(), visit.param(0)).await?;
        Ok(report.map_or_else(|| not_found(visit), |report| Response::ok(snapshot(&report))))
    }

    pub(crate) async fn cancel(&self, visit: &Visit) -> Result<Response, Failure> {
        let (visitor, id) = (visit.visitor(), visit.param(0));
        if let Some(report) = self.find(&visitor, id).await?
            && self.call_off(&visitor, &report).await?.is_some()
        {
            return Ok(Response::ok(json!({"taskId": id, "state": "CANCELLED"})));
        }
        Ok(refuse(404, "not_cancellable", id, "the task is unknown or has ended"))
    }

    pub(crate) async fn wait(&self, visit: &Visit) -> Result<Response, Failure> {
        let (query, default_ms) = (visit.query(), MODE_PATIENCE.as_millis() as i64);
        let patience =
            Duration::from_millis(query.clamped("timeout", 0..=WAIT_MS_MAX, default_ms)?);
        let Some(report) = self.find(&visit.visitor(), visit.param(0)).await? else {
            return Ok(not_found(visit));
        };
        let report = self.watch(&report).end_within(visit, patience).await?;
        let mut body = snapshot(&report);
        if report.ending.is_some() {
            return Ok(Response::ok(body));
        }
        body["hint"] = json!("the task has not ended; ask again, or follow its /stream");
        Ok(Response::new(if query.has("timeout") { 202 } else { 303 }, body))
    }

    pub(crate) async fn stream(&self, visit: &Visit) -> Result<Response, Failure> {
        let Some(report) = self.find(&visit.visitor(), visit.param(0)).await? else {
            return Ok(not_found(visit));
        };
        let (watch, first) = (self.watch(&report), data_line(snapshot(&report)));
        visit.open_stream();
        if report.ending.is_some() {
            visit.send_last(first + "event: end\ndata: {}\n\n");
            return Ok(Response::empty());
        }
        let change = |state, data: Option<&str>| {
            let state = name_of(state).to_ascii_lowercase();
            data_line(without_nulls(json!({"taskId": report.id(), "state": state, "data": data})))
        };
        visit.send(first).await?;
        let ended = watch.relay(visit, |text| change(State::Working, Some(text))).await?;
        visit.send_last(change(ended.state(), ended.output()));
        Ok(Response::empty())
    }
}
