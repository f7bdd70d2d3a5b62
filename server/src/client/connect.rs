//! How `millrace pub` and `millrace sub` reach a broker.

use std::path::PathBuf;

use anyhow::{Result, anyhow, ensure};
use millrace_client::{ConnectOptions, Error, PollingClient, Tls};

use crate::settings::read_text;

const DEFAULT_URL: &str = "http://127.0.0.1:10105";

/// The options that say how to connect to a broker. Not `Debug`, since it holds a token.
#[derive(clap::Args)]
pub(super) struct ConnectArgs {
    /// The broker's address, such as unix:PATH on its machine, or several with commas between them
    #[arg(long, default_value = DEFAULT_URL)]
    url: String,
    /// A token from the access file, or a JWT
    #[arg(long, env = "MILLRACE_TOKEN", hide_env_values = true)]
    token: Option<String>,
    /// The authorities that vouch for the broker, in PEM [default: the system's]
    #[arg(long, value_name = "FILE")]
    ca: Option<PathBuf>,
    /// A client certificate, in PEM
    #[arg(long, value_name = "FILE", requires = "key")]
    cert: Option<PathBuf>,
    /// Its private key, in PEM
    #[arg(long, value_name = "FILE", requires = "cert")]
    key: Option<PathBuf>,
}

impl ConnectArgs {
    pub(super) fn connect(&self) -> Result<PollingClient> {
        let read = |path: &Option<PathBuf>| path.as_deref().map(read_text).transpose();
        let tls = Tls { ca: read(&self.ca)?, identity: read(&self.cert)?.zip(read(&self.key)?) };
        let has_files = tls.ca.is_some() || tls.identity.is_some();
        ensure!(
            !(has_files && (self.url.contains("http://") || self.url.contains("unix:"))),
            "--ca and --cert need an https:// address as --url"
        );
        let mut options = ConnectOptions { tls, ..ConnectOptions::new(&self.url) };
        if let Some(token) = self.token.as_ref().filter(|token| !token.trim().is_empty()) {
            options = options.with_token(token);
        }
        PollingClient::connect(options).map_err(|error| match &error {
            Error::Connection(text) if text.contains("certificate") => {
                anyhow!("{error} (--ca names the authority to trust)")
            }
            _ => error.into(),
        })
    }
}
