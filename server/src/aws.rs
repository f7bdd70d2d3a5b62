//! Secrets from AWS Secrets Manager, with credentials from wherever AWS's own tools look for them.

use std::env;
use std::time::Duration;

use anyhow::{Context as _, Result, bail};
use bytes::Bytes;
use reqsign_aws_v4::{DefaultCredentialProvider, RequestSigner};
use reqsign_core::hash::hex_sha256;
use reqsign_core::{Context, Error, FileRead, HttpSend, OsEnv, Signer};
use serde_json::{Value, json};

const TIMEOUT: Duration = Duration::from_secs(10);

/// Fetches the secret that `ARN` names, or one member of it for `ARN[field]`. This blocks.
pub(crate) fn secret(reference: &str) -> Result<String> {
    let Some((arn, field)) = reference.strip_suffix(']').and_then(|it| it.rsplit_once('[')) else {
        return fetch(reference);
    };
    let members: Value =
        fetch(arn)?.parse().ok().context("the secret is not JSON, so it has no fields")?;
    match members.get(field) {
        Some(Value::String(text)) => Ok(text.clone()),
        None | Some(Value::Null) => bail!("the secret has no field {field:?}"),
        Some(other) => Ok(other.to_string()),
    }
}

fn fetch(arn: &str) -> Result<String> {
    let ["arn", partition, "secretsmanager", region, _, "secret", ..] =
        arn.split(':').collect::<Vec<_>>()[..]
    else {
        bail!("the form is arn:aws:secretsmanager:REGION:ACCOUNT:secret:NAME");
    };
    let domain = if partition == "aws-cn" { "amazonaws.com.cn" } else { "amazonaws.com" };
    let url =
        env::var("AWS_ENDPOINT_URL_SECRETS_MANAGER").or_else(|_| env::var("AWS_ENDPOINT_URL"));
    let url = url.unwrap_or_else(|_| format!("https://secretsmanager.{region}.{domain}"));

    let body = json!({"SecretId": arn}).to_string();
    let (mut head, body) = http::Request::post(url)
        .header("content-type", "application/x-amz-json-1.1")
        .header("x-amz-target", "secretsmanager.GetSecretValue")
        .header("x-amz-content-sha256", hex_sha256(body.as_bytes()))
        .body(Bytes::from(body))?
        .into_parts();
    let host = Host(crate::http_client::agent(TIMEOUT));
    let context =
        Context::new().with_env(OsEnv).with_file_read(host.clone()).with_http_send(host.clone());
    let signer = Signer::new(
        context,
        DefaultCredentialProvider::new(),
        RequestSigner::new("secretsmanager", region),
    );
    pollster::block_on(signer.sign(&mut head, None)).context("there are no AWS credentials")?;

    let response = host
        .send(http::Request::from_parts(head, body))
        .context("Secrets Manager does not answer")?;
    let answer: Value = serde_json::from_slice(response.body()).unwrap_or_default();
    match (answer["SecretString"].as_str(), answer["__type"].as_str()) {
        (Some(text), _) => Ok(text.to_owned()),
        _ if response.status().is_success() => bail!("the secret is binary, and must be text"),
        (_, kind) => {
            bail!("Secrets Manager answers {} {}", response.status(), kind.unwrap_or_default())
        }
    }
}

/// Gives the search for credentials its access to files and to the network.
#[derive(Clone, Debug)]
struct Host(ureq::Agent);

impl Host {
    fn send(&self, request: http::Request<Bytes>) -> Result<http::Response<Bytes>, ureq::Error> {
        let (head, mut body) = self.0.run(request.map(Vec::from))?.into_parts();
        Ok(http::Response::from_parts(head, body.read_to_vec()?.into()))
    }
}

impl FileRead for Host {
    async fn file_read(&self, path: &str) -> reqsign_core::Result<Vec<u8>> {
        std::fs::read(path).map_err(|error| Error::unexpected(path).with_source(error))
    }
}

impl HttpSend for Host {
    async fn http_send(
        &self,
        request: http::Request<Bytes>,
    ) -> reqsign_core::Result<http::Response<Bytes>> {
        self.send(request).map_err(|error| Error::unexpected("no answer").with_source(error))
    }
}
