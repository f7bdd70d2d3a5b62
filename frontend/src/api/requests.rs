//! Parses the requests that HTTP and WebSocket have in common.

use millrace_core::{
    ApiError, DeliveryId, DeliveryUpdate, EventBuf, Events, Fields, Mode, Name, Offset, Options,
    Request, Start, Subscription, Topics, missing, parse_time,
};

use super::AnswerKind;

const HOUR_MS: u32 = 60 * 60 * 1000;
const ACK_TIMEOUT_MS_MAX: u32 = 12 * HOUR_MS;
const NACK_DELAY_MS_MAX: u64 = 7 * 24 * HOUR_MS as u64;
const INFLIGHT_MAX: u32 = 100_000;

pub(super) type Parsed = Result<(Request, AnswerKind), ApiError>;

pub(super) fn publish(topic: Name, events: Events) -> Parsed {
    Ok((Request::Publish { topic, events }, AnswerKind::Publish))
}

pub(super) fn request_reply(fields: &Fields<'_>, event: EventBuf) -> Parsed {
    let timeout_ms = fields.number("timeoutMs", 0..=HOUR_MS.into())?.unwrap_or(30_000);
    Ok((
        Request::RequestReply { topic: fields.topic()?, event, timeout_ms },
        AnswerKind::RequestReply,
    ))
}

/// Reads the `event` member of a message.
pub(super) fn event(fields: &Fields<'_>, bytes_max: usize) -> Result<EventBuf, ApiError> {
    EventBuf::new(fields.json("event").ok_or_else(|| missing("event"))?, bytes_max)
}

pub(super) fn reply(
    fields: &Fields<'_>,
    event: impl FnOnce() -> Result<EventBuf, ApiError>,
) -> Parsed {
    let request = Request::Reply { correlation: fields.name("correlationId")?, event: event()? };
    Ok((request, AnswerKind::Reply { status: 200 }))
}

pub(super) fn subscribe(fields: &Fields<'_>) -> Parsed {
    const MODES: [(&str, Mode); 4] = [
        ("BROADCAST", Mode::Broadcast),
        ("MULTICAST", Mode::Multicast),
        ("LOAD_BALANCE", Mode::LoadBalance),
        ("LOAD_BALANCE_STICKY", Mode::LoadBalance),
    ];
    let (client, topics, filter) = (fields.name("clientId")?, fields.topics()?, fields.filter()?);
    let mode = fields.word("mode", &MODES)?.ok_or_else(|| missing("mode"))?;
    let group = fields.text("group")?.unwrap_or_default().into_owned();
    let options = Options {
        exclusive: fields.flag("exclusive")?.unwrap_or(false),
        ordered: fields.flag("ordered")?.unwrap_or(false),
        drop_oldest: fields
            .word("overflow", &[("reject", false), ("drop-oldest", true)])?
            .unwrap_or(false),
        respect_ttl: fields.flag("respectTtl")?,
        ack_timeout_ms: fields.number("ackTimeoutMs", 1..=ACK_TIMEOUT_MS_MAX)?,
        attempts_max: fields.number("maxAttempts", 0..=i32::MAX as u32)?,
        inflight_max: fields.number("maxInFlight", 1..=INFLIGHT_MAX)?,
        backlog_bytes_max: fields.number("maxBacklogBytes", 1..=i64::MAX as u64)?,
    };
    if !group.is_empty() {
        Name::new("group", &group)?;
    }
    if mode != Mode::LoadBalance && (options.exclusive || !group.is_empty()) {
        return Err(ApiError::parameter("group and exclusive need mode LOAD_BALANCE"));
    }
    let start = parse_start(fields, &topics)?;
    let wanted = Subscription { client, topics, filter, mode, group, start, options };
    Ok((Request::Subscribe(Box::new(wanted)), AnswerKind::Subscribe))
}

pub(super) fn parse_start(fields: &Fields<'_>, topics: &Topics) -> Result<Option<Start>, ApiError> {
    let start = fields.text("start")?.map(|start| start_of(start.trim())).transpose()?;
    if matches!(start, Some(Start::Offset(_))) && topics.single().is_none() {
        return Err(ApiError::parameter(
            "start may be an offset only on one topic, not on a pattern",
        ));
    }
    Ok(start)
}

fn start_of(text: &str) -> Result<Start, ApiError> {
    let words = [("earliest", Start::Earliest), ("latest", Start::Latest)];
    let word = words
        .into_iter()
        .find_map(|(word, start)| text.eq_ignore_ascii_case(word).then_some(start));
    word.or_else(|| text.parse().ok().map(|offset| Start::Offset(Offset(offset))))
        .or_else(|| parse_time(text).map(Start::Time))
        .ok_or_else(|| {
            ApiError::parameter(
                r#"start must be "earliest", "latest", an offset or an RFC 3339 time"#,
            )
        })
}

pub(super) fn unsubscribe(fields: &Fields<'_>) -> Parsed {
    let topics = fields.has("topic").then(|| fields.topics()).transpose()?;
    Ok((Request::Unsubscribe { client: fields.name("clientId")?, topics }, AnswerKind::Unsubscribe))
}

/// An id that cannot be parsed is treated like one that was never given out.
pub(super) fn ack(fields: &Fields<'_>) -> Parsed {
    let one = fields.text("deliveryId")?;
    let Some(many) = fields.json("deliveryIds") else {
        let id = one.ok_or_else(|| missing("deliveryId or deliveryIds"))?;
        return Ok((Request::Ack(id.parse().into_iter().collect()), AnswerKind::AckOne));
    };
    let refuse = || ApiError::parameter("deliveryIds must be an array of strings");
    let mut ids: Vec<_> = one.and_then(|id| id.parse().ok()).into_iter().collect();
    for id in many.elements().ok_or_else(refuse)? {
        ids.extend(id.as_str().ok_or_else(refuse)?.parse::<DeliveryId>());
    }
    Ok((Request::Ack(ids), AnswerKind::AckMany))
}

pub(super) fn nack(fields: &Fields<'_>) -> Parsed {
    let delay_ms = fields.number("delayMs", 0..=NACK_DELAY_MS_MAX)?.unwrap_or(0);
    let requeue = fields.flag("requeue")?.unwrap_or(true);
    Ok((update_delivery(fields, DeliveryUpdate::of_nack(delay_ms, requeue))?, AnswerKind::Nack))
}

pub(super) fn extend(fields: &Fields<'_>) -> Parsed {
    let timeout_ms = fields.number("timeoutMs", 1..=ACK_TIMEOUT_MS_MAX.into())?;
    Ok((update_delivery(fields, DeliveryUpdate::Extend { timeout_ms })?, AnswerKind::Extend))
}

/// Checks the fields of a native nack.
pub(crate) fn nack_with(delay_ms: u64, requeue: bool) -> Result<DeliveryUpdate, ApiError> {
    check_at_most("the delay", delay_ms, NACK_DELAY_MS_MAX)
        .map(|()| DeliveryUpdate::of_nack(delay_ms, requeue))
}

/// Checks the field of a native extend, where zero stands for none.
pub(crate) fn extension_by(timeout_ms: u64) -> Result<DeliveryUpdate, ApiError> {
    check_at_most("the timeout", timeout_ms, ACK_TIMEOUT_MS_MAX.into())?;
    Ok(DeliveryUpdate::Extend { timeout_ms: (timeout_ms > 0).then_some(timeout_ms) })
}

fn check_at_most(what: &str, ms: u64, max: u64) -> Result<(), ApiError> {
    if ms <= max {
        Ok(())
    } else {
        Err(ApiError::parameter(format!("{what} may be {max} ms at most")))
    }
}

fn update_delivery(fields: &Fields<'_>, update: DeliveryUpdate) -> Result<Request, ApiError> {
    let (id, attempt) = (fields.required("deliveryId")?, fields.number("attempt", 1..=u32::MAX)?);
    Ok(Request::UpdateDelivery {
        id: id.parse().map_err(|()| DeliveryId::unknown())?,
        attempt,
        update,
    })
}
