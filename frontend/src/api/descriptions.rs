//! Serves the OpenAPI and AsyncAPI descriptions in `docs`, adapted to this broker's settings.

use std::sync::LazyLock;

use millrace_core::ApiError;
use serde_json::{Value, json};

use super::Action;
use super::call::Call;
use crate::response::Response;

fn parse(yaml: &str) -> Value {
    serde_saphyr::from_str(yaml).expect("a test has read it")
}

pub(super) static OPEN_API: LazyLock<Value> =
    LazyLock::new(|| parse(include_str!("../../../docs/openapi.yaml")));
pub(super) static ASYNC_API: LazyLock<Value> =
    LazyLock::new(|| parse(include_str!("../../../docs/asyncapi.yaml")));

pub(super) fn open_api(call: Call<'_>) -> Result<Action, ApiError> {
    let mut description = OPEN_API.clone();
    description["servers"] = json!([{"url": format!("{}/", call.config.context_path)}]);
    description["paths"].as_object_mut().expect("it has paths").retain(|path, item| {
        let operations = item.as_object_mut().expect("a path has operations");
        operations.retain(|method, _| call.routes.has(call.port, method, path));
        !operations.is_empty()
    });
    Ok(Action::Respond(Response::ok(description)))
}

pub(super) fn async_api(call: Call<'_>) -> Result<Action, ApiError> {
    let mut description = ASYNC_API.clone();
    let host = String::from_utf8_lossy(call.head.header("host").unwrap_or(b"localhost"));
    let protocol = if call.config.has_tls { "wss" } else { "ws" };
    description["servers"]["traffic"] =
        json!({"host": host, "protocol": protocol, "pathname": call.config.context_path});
    Ok(Action::Respond(Response::ok(description)))
}
