//! The one call to librdkafka that its Rust binding cannot make safely.

#![expect(unsafe_code, reason = "the binding has no way to ask")]

use std::ffi::CStr;
use std::ptr::{null, null_mut};

use rdkafka::bindings::{rd_kafka_header_get_all, rd_kafka_message_headers};
use rdkafka::message::BorrowedMessage;
use rdkafka::types::RDKafkaRespErr::RD_KAFKA_RESP_ERR_NO_ERROR as NO_ERROR;

/// Whether the header at `index` has a name in UTF-8. `rdkafka` panics at any other, and Kafka stores
/// whatever a producer sends.
pub fn has_text_name(message: &BorrowedMessage<'_>, index: usize) -> bool {
    let (mut headers, mut name, mut value, mut len) = (null_mut(), null(), null(), 0);
    // SAFETY: The message is borrowed, and owns its headers. Each pointer is used only after the call
    // that sets it has succeeded, and librdkafka ends a name with a zero.
    unsafe {
        rd_kafka_message_headers(message.ptr(), &mut headers) == NO_ERROR
            && rd_kafka_header_get_all(headers, index, &mut name, &mut value, &mut len) == NO_ERROR
            && CStr::from_ptr(name).to_str().is_ok()
    }
}
