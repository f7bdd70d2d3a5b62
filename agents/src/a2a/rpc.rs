//! The public A2A protocol over JSON-RPC. Each agent has an endpoint of its own, since a message
//! names none.

use std::time::Duration;

use millrace_core::{ApiError, Fields, Json, Parser, missing};
use millrace_frontend::Response;
use millrace_gateway::payload::random_id;
use millrace_gateway::{Exchange, data_line};
use serde_json::{Value, json};

use super::tasks::{Order, Report};
use super::watch::Watch;
use super::{A2aService, shapes};

const PARSE_ERROR: i32 = -32700;
const INVALID_REQUEST: i32 = -32600;
const METHOD_NOT_FOUND: i32 = -32601;
const INVALID_PARAMS: i32 = -32602;
const INTERNAL_ERROR: i32 = -32603;
const TASK_NOT_FOUND: i32 = -32001;
const NOT_CANCELABLE: i32 = -32002;
const NO_PUSH_NOTIFICATIONS: i32 = -32003;
const UNSUPPORTED_OPERATION: i32 = -32004;
const UNSUPPORTED_CONTENT: i32 = -32005;
const NO_EXTENDED_CARD: i32 = -32007;
const UNSUPPORTED_VERSION: i32 = -32009;

struct Fault(i32, ApiError);

fn fault(code: i32, message: &str) -> Fault {
    Fault(code, ApiError::parameter(message))
}

impl From<ApiError> for Fault {
    fn from(error: ApiError) -> Self {
        let code = match error.status() {
            400 | 413 => INVALID_PARAMS,
            401 | 403 => INVALID_REQUEST,
            _ => INTERNAL_ERROR,
        };
        Self(code, error)
    }
}

/// `id` is JSON.
fn rpc_error(id: &str, code: i32, message: &str) -> String {
    let error = json!({"code": code, "message": message});
    format!(r#"{{"jsonrpc":"2.0","id":{id},"error":{error}}}"#)
}

/// The format of an error that comes up before the request's id is known.
pub(super) fn error_response(error: ApiError) -> Response {
    let code = if error.status() < 500 { INVALID_REQUEST } else { INTERNAL_ERROR };
    Response::new(error.status(), rpc_error("null", code, &error.message)).with_error(error)
}

struct Call<'a> {
    exchange: &'a Exchange,
    /// As JSON.
    id: &'a str,
    params: Fields<'a>,
}

impl Call<'_> {
    fn result(&self, result: &Value) -> String {
        format!(r#"{{"jsonrpc":"2.0","id":{},"result":{result}}}"#, self.id)
    }

    fn answer(&self, result: &Value) -> Result<Response, Fault> {
        Ok(Response::new(200, self.result(result)))
    }

    async fn stream(&self, report: &Report, watch: Watch<'_>) -> Result<Response, Fault> {
        let (exchange, line) = (self.exchange, |result| data_line(self.result(&result)));
        exchange.open_stream();
        let relay = async {
            exchange.send(line(json!({"task": shapes::task(report, true)}))).await?;
            watch.relay(exchange, |text| line(shapes::progress(report, text))).await
        };
        exchange.send_last(match relay.await {
            Ok(ended) => shapes::last_updates(&ended).map(line).collect(),
            Err(error) => data_line(rpc_error(self.id, INTERNAL_ERROR, &error.message)),
        });
        Ok(Response::empty())
    }
}

impl A2aService {
    pub(crate) async fn rpc(&self, exchange: &Exchange) -> Result<Response, ApiError> {
        let (mut parser, mut id) = (Parser::default(), "null");
        let outcome = match parser.parse(&exchange.request.body) {
            Ok(json) => self.dispatch(exchange, json, &mut id).await,
            Err(error) => Err(Fault(PARSE_ERROR, error)),
        };
        Ok(outcome.unwrap_or_else(|Fault(code, error)| {
            let status = if error.is_denial() { error.status() } else { 200 };
            Response::new(status, rpc_error(id, code, &error.message)).with_error(error)
        }))
    }

    /// Sets `id` as soon as it is known.
    async fn dispatch<'a>(
        &self,
        exchange: &'a Exchange,
        json: Json<'a>,
        id: &mut &'a str,
    ) -> Result<Response, Fault> {
        let invalid = || {
            fault(
                INVALID_REQUEST,
                r#"one object with "jsonrpc":"2.0", an id and a method is expected"#,
            )
        };
        let request = Fields::of_object(json).map_err(|_| invalid())?;
        let is_scalar = |id: &&str| !id.starts_with(['{', '[', 't', 'f']);
        *id = request.json("id").map(Json::raw).filter(is_scalar).ok_or_else(invalid)?;
        let text = |name| request.json(name).and_then(Json::as_str);
        let method = text("method")
            .filter(|_| text("jsonrpc").as_deref() == Some("2.0"))
            .ok_or_else(invalid)?;
        if exchange
            .header("a2a-version")
            .is_some_and(|it| !it.is_empty() && it.split('.').next() != Some("1"))
        {
            return Err(fault(UNSUPPORTED_VERSION, "A2A-Version must be 1.0"));
        }
        let call = Call { exchange, id, params: request.object("params")? };
        match &*method {
            "SendMessage" => self.send_message(&call).await,
            "SendStreamingMessage" => {
                let order = self.order_in(&call).await?;
                let watch = self.watch(&order.report);
                call.stream(&self.send(&exchange.principal(), order).await?, watch).await
            }
            "GetTask" => {
                call.answer(&shapes::task(&self.task_in(&call, &call.params, "id").await?, true))
            }
            "CancelTask" => {
                let report = self.task_in(&call, &call.params, "id").await?;
                let cancelled = self.call_off(&exchange.principal(), &report).await?;
                let cancelled =
                    cancelled.ok_or_else(|| fault(NOT_CANCELABLE, "the task has ended"))?;
                call.answer(&shapes::task(&cancelled, true))
            }
            "SubscribeToTask" => match self.task_in(&call, &call.params, "id").await? {
                report if report.ending.is_some() => {
                    Err(fault(UNSUPPORTED_OPERATION, "the task has ended"))
                }
                report => call.stream(&report, self.watch(&report)).await,
            },
            "ListTasks" => self.list_tasks(&call).await,
            "GetExtendedAgentCard" => {
                Err(fault(NO_EXTENDED_CARD, "the agent has no extended card"))
            }
            other if other.contains("PushNotificationConfig") => {
                Err(fault(NO_PUSH_NOTIFICATIONS, "the gateway sends no push notifications"))
            }
            _ => Err(fault(METHOD_NOT_FOUND, "A2A 1.0 has no such method")),
        }
    }

    async fn task_in(
        &self,
        call: &Call<'_>,
        fields: &Fields<'_>,
        field: &str,
    ) -> Result<Report, Fault> {
        let report = self.find(&call.exchange.principal(), &fields.required(field)?).await?;
        let report = report.filter(|report| report.task.agent == call.exchange.param(0));
        report.ok_or_else(|| fault(TASK_NOT_FOUND, "the agent has no such task"))
    }

    async fn order_in(&self, call: &Call<'_>) -> Result<Order, Fault> {
        let message = call.params.object("message")?;
        if message.filled("taskId")?.is_some() {
            self.task_in(call, &message, "taskId").await?;
            return Err(fault(
                UNSUPPORTED_OPERATION,
                "a task takes one message; send the next in its context",
            ));
        }
        let text_of = |part| {
            let part = Fields::of_object(part)?;
            let text = part.text("text")?.or(part.json("data").map(|data| data.raw().into()));
            text.ok_or_else(|| fault(UNSUPPORTED_CONTENT, "each part must have text or data"))
        };
        let texts: Vec<_> =
            message.elements("parts")?.into_iter().map(text_of).collect::<Result<_, _>>()?;
        if texts.is_empty() {
            return Err(missing("a message with parts").into());
        }
        let context = message.filled("contextId")?.unwrap_or_else(|| random_id().into());
        let (principal, agent) = (call.exchange.principal(), call.exchange.param(0));
        Ok(self.prepare(&principal, (agent, &texts.join("\n")), (None, Some(&context))).await?)
    }

    async fn send_message(&self, call: &Call<'_>) -> Result<Response, Fault> {
        let is_immediate = call.params.object("configuration")?.flag("returnImmediately")?;
        let mut report = self.send(&call.exchange.principal(), self.order_in(call).await?).await?;
        if is_immediate != Some(true) {
            // The task's own timeout ends the wait, unless its store is away.
            let patience = self.cx.config.task_timeout + Duration::from_secs(10);
            report = self.watch(&report).end_within(call.exchange, patience).await?;
        }
        call.answer(&json!({"task": shapes::task(&report, true)}))
    }

    /// A page's token is the id of its last task, so that new tasks shift nothing.
    async fn list_tasks(&self, call: &Call<'_>) -> Result<Response, Fault> {
        let params = &call.params;
        let (context, after) = (params.filled("contextId")?, params.filled("pageToken")?);
        let status = params.filled("status")?.filter(|status| status != "TASK_STATE_UNSPECIFIED");
        let size = params.number("pageSize", 1..=100)?.unwrap_or(50);
        let with_artifacts = params.flag("includeArtifacts")? == Some(true);
        let is_wanted = |report: &&Report| {
            report.task.agent == call.exchange.param(0)
                && context.as_ref().is_none_or(|context| context == shapes::context_of(report))
                && status.as_ref().is_none_or(|status| status == shapes::state_name(report.state()))
        };
        let all = self.all(&call.exchange.principal()).await?;
        let start = after.map_or(Some(0), |id| Some(all.iter().position(|it| it.id() == id)? + 1));
        let start =
            start.ok_or_else(|| fault(INVALID_PARAMS, "pageToken is unknown, or too old"))?;
        let mut rest = all[start..].iter().filter(is_wanted);
        let page = Vec::from_iter(rest.by_ref().take(size));
        call.answer(&json!({
            "nextPageToken": rest.next().and(page.last()).map_or("", |last| last.id()),
            "tasks": Vec::from_iter(page.iter().map(|report| shapes::task(report, with_artifacts))),
            "pageSize": size,
            "totalSize": all.iter().filter(is_wanted).count(),
        }))
    }
}
