//! The bodies of messages that were published with AMQP 1.0.

use lapin::message::Delivery;

/// An `amqp-value` section starts so. RabbitMQ passes it on encoded, unlike a `data` section.
const VALUE_SECTION: &[u8] = b"\x00\x53\x77";

/// Takes a string or bytes out of their section. No JSON starts like one.
pub fn unwrap(delivery: &mut Delivery) {
    let header = match delivery.data.strip_prefix(VALUE_SECTION) {
        Some([0xa0 | 0xa1, length, rest @ ..]) if usize::from(*length) == rest.len() => 2,
        Some([0xb0 | 0xb1, a, b, c, d, rest @ ..]) if u32::from_be_bytes([*a, *b, *c, *d]) as usize == rest.len() => 5,
        _ => return,
    };
    delivery.data.drain(..VALUE_SECTION.len() + header);
}
