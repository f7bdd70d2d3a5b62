//! The JSON of commands, answers and notices, which is that of `/ws`.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::{Error, FeedOptions, FeedUpdate, SubscribeOptions, WillOptions};

#[derive(Serialize)]
#[serde(tag = "op", rename_all = "lowercase", rename_all_fields = "camelCase")]
pub(super) enum Command<'a> {
    Feed(&'a FeedOptions),
    Update {
        feed: i64,
        #[serde(flatten)]
        update: &'a FeedUpdate,
    },
    Demand {
        topic: &'a str,
    },
    Will {
        topic: &'a str,
        #[serde(flatten)]
        options: &'a WillOptions,
    },
    Withdraw {
        topic: &'a str,
    },
    Cancel {
        feed: i64,
    },
    Subscribe(&'a SubscribeOptions),
    Unsubscribe {
        client_id: &'a str,
        topic: &'a str,
    },
    Publish {
        topic: &'a str,
        event: &'a RawValue,
    },
    Request {
        topic: &'a str,
        timeout_ms: u64,
    },
    Reply {
        correlation_id: &'a str,
    },
    Auth {
        token: &'a str,
    },
}

impl Command<'_> {
    pub(super) fn write(&self, id: Option<i64>, out: &mut Vec<u8>) {
        serde_json::to_writer(&mut *out, self).expect("writing to a vector cannot fail");
        if let Some(id) = id {
            out.pop();
            out.extend_from_slice(br#","id":"#);
            serde_json::to_writer(&mut *out, &id).expect("writing to a vector cannot fail");
            out.push(b'}');
        }
    }
}

/// Any answer or notice.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Notice<'a> {
    pub(super) op: &'a str,
    pub(super) id: Option<i64>,
    pub(super) feed: Option<i64>,
    pub(super) count: Option<u64>,
    pub(super) subscription_id: Option<&'a str>,
    #[serde(default, borrow)]
    pub(super) cursor: Cow<'a, str>,
    #[serde(default, borrow)]
    pub(super) topic: Cow<'a, str>,
    #[serde(default, borrow)]
    pub(super) subject: Cow<'a, str>,
    #[serde(default)]
    pub(super) reason: &'a str,
    #[serde(default)]
    code: &'a str,
    #[serde(default, borrow)]
    error: Cow<'a, str>,
}

impl Notice<'_> {
    pub(super) fn result(&self) -> Result<(), Error> {
        let Self { op: "error", code, error, .. } = self else { return Ok(()) };
        Err(Error::Refused { code: (*code).into(), message: error.to_string() })
    }
}
