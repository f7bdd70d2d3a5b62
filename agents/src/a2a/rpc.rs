//! The public A2A protocol over JSON-RPC. Each agent has its own endpoint, since a message does not
//! name an agent.

use std::time::Duration;

use millrace_core::{ApiError, Fields, Json, Parser, missing};
use millrace_frontend::Response;
use millrace_gateway::payload::random_id;
use millrace_gateway::{Exchange, data_line};
use serde_json::{Value, json};

use super::task::TaskSnapshot;
use super::tasks::PendingTask;
use super::watch::Watch;
use super::{A2aService, messages};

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

/// A JSON-RPC error code, and the error that caused it.
struct RpcError(i32, ApiError);

fn rpc_error(code: i32, message: &str) -> RpcError {
    RpcError(code, ApiError::parameter(message))
}

impl From<ApiError> for RpcError {
    fn from(error: ApiError) -> Self {
        let code = match error.status() {
            400 | 413 => INVALID_PARAMS,
            401 | 403 => INVALID_REQUEST,
            _ => INTERNAL_ERROR,
        };
        Self(code, error)
    }
}

/// Encodes a JSON-RPC error response. `id` must be JSON text.
fn encode_error(id: &str, code: i32, message: &str) -> String {
    let error = json!({"code": code, "message": message});
    format!(r#"{{"jsonrpc":"2.0","id":{id},"error":{error}}}"#)
}

/// The format of an error that occurs before the request's id is known.
pub(super) fn error_response(error: ApiError) -> Response {
    let code = if error.status() < 500 { INVALID_REQUEST } else { INTERNAL_ERROR };
    Response::new(error.status(), encode_error("null", code, &error.message)).with_error(error)
}

struct Call<'a> {
    exchange: &'a Exchange,
    /// The request's id, as JSON text.
    id: &'a str,
    params: Fields<'a>,
}

impl Call<'_> {
    fn encode_result(&self, result: &Value) -> String {
        format!(r#"{{"jsonrpc":"2.0","id":{},"result":{result}}}"#, self.id)
    }

    fn respond(&self, result: &Value) -> Result<Response, RpcError> {
        Ok(Response::new(200, self.encode_result(result)))
    }

    async fn stream(
        &self,
        snapshot: &TaskSnapshot,
        watch: Watch<'_>,
    ) -> Result<Response, RpcError> {
        let (exchange, line) = (self.exchange, |result| data_line(self.encode_result(&result)));
        exchange.open_stream();
        let relay = async {
            exchange.send(line(json!({"task": messages::task(snapshot, true)}))).await?;
            watch.relay(exchange, |text| line(messages::progress(snapshot, text))).await
        };
        exchange.send_last(match relay.await {
            Ok(ended) => messages::last_updates(&ended).map(line).collect(),
            Err(error) => data_line(encode_error(self.id, INTERNAL_ERROR, &error.message)),
        });
        Ok(Response::empty())
    }
}

impl A2aService {
    pub(super) async fn rpc(&self, exchange: &Exchange) -> Result<Response, ApiError> {
        let (mut parser, mut id) = (Parser::default(), "null");
        let outcome = match parser.parse(&exchange.request.body) {
            Ok(json) => self.dispatch(exchange, json, &mut id).await,
            Err(error) => Err(RpcError(PARSE_ERROR, error)),
        };
        Ok(outcome.unwrap_or_else(|RpcError(code, error)| {
            let status = if error.is_denial() { error.status() } else { 200 };
            Response::new(status, encode_error(id, code, &error.message)).with_error(error)
        }))
    }

    /// Validates the request and calls its method. Sets `id` as soon as it is known, so that the
    /// caller can put it in an error response.
    async fn dispatch<'a>(
        &self,
        exchange: &'a Exchange,
        json: Json<'a>,
        id: &mut &'a str,
    ) -> Result<Response, RpcError> {
        let invalid = || {
            rpc_error(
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
            return Err(rpc_error(UNSUPPORTED_VERSION, "A2A-Version must be 1.0"));
        }
        let call = Call { exchange, id, params: request.object("params")? };
        match &*method {
            "SendMessage" => self.send_message(&call).await,
            "SendStreamingMessage" => {
                let pending = self.prepare_task(&call).await?;
                let watch = self.watchers.watch(&pending.snapshot);
                call.stream(&self.tasks.send(&exchange.principal(), pending).await?, watch).await
            }
            "GetTask" => call
                .respond(&messages::task(&self.find_task(&call, &call.params, "id").await?, true)),
            "CancelTask" => {
                let snapshot = self.find_task(&call, &call.params, "id").await?;
                let cancelled = self.tasks.cancel(&exchange.principal(), &snapshot).await?;
                let cancelled =
                    cancelled.ok_or_else(|| rpc_error(NOT_CANCELABLE, "the task has ended"))?;
                call.respond(&messages::task(&cancelled, true))
            }
            "SubscribeToTask" => match self.find_task(&call, &call.params, "id").await? {
                snapshot if snapshot.result.is_some() => {
                    Err(rpc_error(UNSUPPORTED_OPERATION, "the task has ended"))
                }
                snapshot => call.stream(&snapshot, self.watchers.watch(&snapshot)).await,
            },
            "ListTasks" => self.list_tasks(&call).await,
            "GetExtendedAgentCard" => {
                Err(rpc_error(NO_EXTENDED_CARD, "the agent has no extended card"))
            }
            other if other.contains("PushNotificationConfig") => {
                Err(rpc_error(NO_PUSH_NOTIFICATIONS, "the gateway sends no push notifications"))
            }
            _ => Err(rpc_error(METHOD_NOT_FOUND, "A2A 1.0 has no such method")),
        }
    }

    /// Finds the task whose id is in `field`, among the tasks of this endpoint's agent.
    async fn find_task(
        &self,
        call: &Call<'_>,
        fields: &Fields<'_>,
        field: &str,
    ) -> Result<TaskSnapshot, RpcError> {
        let snapshot =
            self.tasks.find(&call.exchange.principal(), &fields.required(field)?).await?;
        let snapshot = snapshot.filter(|snapshot| snapshot.task.agent == call.exchange.param(0));
        snapshot.ok_or_else(|| rpc_error(TASK_NOT_FOUND, "the agent has no such task"))
    }

    async fn prepare_task(&self, call: &Call<'_>) -> Result<PendingTask, RpcError> {
        let message = call.params.object("message")?;
        if message.filled("taskId")?.is_some() {
            self.find_task(call, &message, "taskId").await?;
            return Err(rpc_error(
                UNSUPPORTED_OPERATION,
                "a task takes one message; send the next in its context",
            ));
        }
        let text_of = |part| {
            let part = Fields::of_object(part)?;
            let text = part.text("text")?.or(part.json("data").map(|data| data.raw().into()));
            text.ok_or_else(|| rpc_error(UNSUPPORTED_CONTENT, "each part must have text or data"))
        };
        let texts: Vec<_> =
            message.elements("parts")?.into_iter().map(text_of).collect::<Result<_, _>>()?;
        if texts.is_empty() {
            return Err(missing("a message with parts").into());
        }
        let context = message.filled("contextId")?.unwrap_or_else(|| random_id().into());
        let (principal, agent) = (call.exchange.principal(), call.exchange.param(0));
        Ok(self
            .tasks
            .prepare(&self.cards, &principal, (agent, &texts.join("\n")), (None, Some(&context)))
            .await?)
    }

    async fn send_message(&self, call: &Call<'_>) -> Result<Response, RpcError> {
        let is_immediate = call.params.object("configuration")?.flag("returnImmediately")?;
        let mut snapshot =
            self.tasks.send(&call.exchange.principal(), self.prepare_task(call).await?).await?;
        if is_immediate != Some(true) {
            // The task's own timeout ends the wait first, unless the registry is unavailable.
            let timeout = self.cx.config.task_timeout + Duration::from_secs(10);
            snapshot = self.watchers.watch(&snapshot).wait_for_end(call.exchange, timeout).await?;
        }
        call.respond(&json!({"task": messages::task(&snapshot, true)}))
    }

    /// A page token is the id of the page's last task, so that new tasks do not shift later pages.
    async fn list_tasks(&self, call: &Call<'_>) -> Result<Response, RpcError> {
        let params = &call.params;
        let (context, after) = (params.filled("contextId")?, params.filled("pageToken")?);
        let status = params.filled("status")?.filter(|status| status != "TASK_STATE_UNSPECIFIED");
        let size = params.number("pageSize", 1..=100)?.unwrap_or(50);
        let with_artifacts = params.flag("includeArtifacts")? == Some(true);
        let is_wanted = |snapshot: &&TaskSnapshot| {
            snapshot.task.agent == call.exchange.param(0)
                && context.as_ref().is_none_or(|context| context == messages::context_id(snapshot))
                && status
                    .as_ref()
                    .is_none_or(|status| status == messages::state_name(snapshot.state()))
        };
        let all = self.tasks.list(&call.exchange.principal()).await?;
        let start = after.map_or(Some(0), |id| Some(all.iter().position(|it| it.id() == id)? + 1));
        let start =
            start.ok_or_else(|| rpc_error(INVALID_PARAMS, "pageToken is unknown, or too old"))?;
        let mut rest = all[start..].iter().filter(is_wanted);
        let page = Vec::from_iter(rest.by_ref().take(size));
        call.respond(&json!({
            "nextPageToken": rest.next().and(page.last()).map_or("", |last| last.id()),
            "tasks": Vec::from_iter(page.iter().map(|snapshot| messages::task(snapshot, with_artifacts))),
            "pageSize": size,
            "totalSize": all.iter().filter(is_wanted).count(),
        }))
    }
}
