//! The crate's only `unsafe` code: four calls to librdkafka that the `rdkafka` crate lacks, or
//! wraps in a way that we cannot use.

#![expect(unsafe_code, reason = "the `rdkafka` crate has no safe form of these calls")]

use std::ffi::{CStr, CString};
use std::ptr::{null, null_mut};
use std::time::Duration;

use rdkafka::ClientContext;
use rdkafka::bindings::*;
use rdkafka::client::Client;
use rdkafka::error::RDKafkaErrorCode as Code;
use rdkafka::message::BorrowedMessage;
use rdkafka::types::RDKafkaRespErr::RD_KAFKA_RESP_ERR_NO_ERROR as NO_ERROR;

/// Returns a record's headers, as names and values. `rdkafka`'s own accessor panics on a name that
/// is not UTF-8, and Kafka stores whatever a producer sends.
pub(super) fn headers<'a>(
    message: &'a BorrowedMessage<'_>,
) -> impl Iterator<Item = (&'a [u8], Option<&'a [u8]>)> + Clone {
    (0..).map_while(|index| {
        let (mut headers, mut name, mut value, mut len) = (null_mut(), null(), null(), 0);
        // SAFETY: The message is borrowed for as long as the results, and owns its headers. Each pointer
        // is used only after the call that sets it has succeeded. A name ends with a zero, and a value is
        // null or has `len` bytes.
        unsafe {
            let exists = rd_kafka_message_headers(message.ptr(), &mut headers) == NO_ERROR
                && rd_kafka_header_get_all(headers, index, &mut name, &mut value, &mut len)
                    == NO_ERROR;
            exists.then(|| {
                let value =
                    (!value.is_null()).then(|| std::slice::from_raw_parts(value.cast(), len));
                (CStr::from_ptr(name).to_bytes(), value)
            })
        }
    })
}

/// Returns the epoch of the leader that stored a record, if the broker sent it.
pub(super) fn leader_epoch(message: &BorrowedMessage<'_>) -> Option<u64> {
    // SAFETY: The message is borrowed, and was fetched by a consumer.
    unsafe { rd_kafka_message_leader_epoch(message.ptr()) }.try_into().ok()
}

/// A topic's name, and the low half of its random id. The id is 0 before Kafka 2.8.
pub(super) type TopicId = (String, Result<u64, Code>);

/// Fetches the ids of these topics, which must be distinct. Blocks until the broker responds.
pub(super) fn topic_ids<C: ClientContext>(
    client: &Client<C>,
    topics: &[&str],
    timeout: Duration,
) -> Result<Vec<TopicId>, Code> {
    let names: Result<Vec<_>, _> = topics.iter().map(|topic| CString::new(*topic)).collect();
    let names = names.map_err(|_| Code::InvalidTopic)?;
    let mut pointers = Vec::from_iter(names.iter().map(|name| name.as_ptr()));
    let (handle, timeout_ms) = (client.native_ptr(), timeout.as_millis().clamp(1, 60_000) as i32);
    // SAFETY: The client and the names outlive the call. The request copies its topics and options, and
    // always puts one event on its queue, at the latest when it times out. Each object is destroyed once,
    // after its last use.
    unsafe {
        let collection =
            rd_kafka_TopicCollection_of_topic_names(pointers.as_mut_ptr(), pointers.len());
        let options = rd_kafka_AdminOptions_new(
            handle,
            rd_kafka_admin_op_t::RD_KAFKA_ADMIN_OP_DESCRIBETOPICS,
        );
        rd_kafka_AdminOptions_set_request_timeout(options, timeout_ms, null_mut(), 0);
        let queue = rd_kafka_queue_new(handle);
        rd_kafka_DescribeTopics(handle, collection, options, queue);
        rd_kafka_AdminOptions_destroy(options);
        rd_kafka_TopicCollection_destroy(collection);
        let event = rd_kafka_queue_poll(queue, 2 * timeout_ms);
        let ids = if event.is_null() { Err(Code::OperationTimedOut) } else { read_ids(event) };
        rd_kafka_event_destroy(event);
        rd_kafka_queue_destroy(queue);
        ids
    }
}

/// # Safety
///
/// `event` must be the response to a `DescribeTopics` request, and not yet destroyed.
unsafe fn read_ids(event: *mut rd_kafka_event_t) -> Result<Vec<TopicId>, Code> {
    // SAFETY: A response without an error has a result with `count` descriptions, each with a name and
    // an id, and with an error or else null. The event owns them all, and nothing is kept of them.
    unsafe {
        if rd_kafka_event_error(event) != NO_ERROR {
            return Err(rd_kafka_event_error(event).into());
        }
        let (result, mut count) = (rd_kafka_event_DescribeTopics_result(event), 0);
        let topics = rd_kafka_DescribeTopics_result_topics(result, &mut count);
        let read = |index| {
            let topic = *topics.add(index);
            let name = CStr::from_ptr(rd_kafka_TopicDescription_name(topic)).to_string_lossy();
            let error = rd_kafka_TopicDescription_error(topic);
            let id = match error.is_null() {
                true => Ok(rd_kafka_Uuid_least_significant_bits(
                    rd_kafka_TopicDescription_topic_id(topic),
                )
                .cast_unsigned()),
                false => Err(rd_kafka_error_code(error).into()),
            };
            (name.into_owned(), id)
        };
        Ok((0..count).map(read).collect())
    }
}

/// Sets the OAuth token for a client's next logins. `extensions` holds names and values in turn.
/// `rdkafka`'s token callback cannot pass extensions, and is never called for an admin client.
pub(super) fn set_oauth_token<C: ClientContext>(
    client: &Client<C>,
    token: &str,
    expires_at_ms: u64,
    principal: &str,
    extensions: &[String],
) -> Result<(), Code> {
    let texts = [token, principal].into_iter().chain(extensions.iter().map(String::as_str));
    let texts: Vec<_> =
        texts.map(CString::new).collect::<Result<_, _>>().map_err(|_| Code::InvalidArgument)?;
    let mut pointers = Vec::from_iter(texts.iter().map(|text| text.as_ptr()));
    let (token, principal, extensions) = (pointers[0], pointers[1], &mut pointers[2..]);
    let (expires_at_ms, mut reason) = (expires_at_ms.cast_signed(), [0; 256]);
    // SAFETY: The client and the texts outlive the call, which copies them. Each length is that of its array.
    let error = unsafe {
        rd_kafka_oauthbearer_set_token(
            client.native_ptr(),
            token,
            expires_at_ms,
            principal,
            extensions.as_mut_ptr(),
            extensions.len(),
            reason.as_mut_ptr(),
            reason.len(),
        )
    };
    if error == NO_ERROR { Ok(()) } else { Err(error.into()) }
}
