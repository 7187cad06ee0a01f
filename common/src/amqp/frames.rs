//! Makes any client's message readable by lapin.
//!
//! lapin reads AMQP short strings as UTF-8, and drops the whole connection over one that isn't, or
//! over deeply nested headers. The broker would redeliver such a message for ever, and its
//! neighbours with it. So on connections that face clients, frames are rewritten before lapin
//! sees them: headers are dropped, since fairq reads none, and so is any property that isn't UTF-8.
//!
//! Some libraries use binary correlation ids, and need them back. Such an id passes through lapin
//! as the value of one private header, and is put back in its place on the way out.

use lapin::BasicProperties;
use lapin::types::{AMQPValue, FieldTable};

use super::short;

const PRIVATE_HEADER: &str = "x-fairq-correlation";
const METHOD_FRAME: u8 = 1;
const HEADER_FRAME: u8 = 2;
const FRAME_END: u8 = 0xCE;
/// Type, channel and size.
const FRAME_HEAD: usize = 7;
/// Class, weight and body size.
const CONTENT_HEAD: usize = 12;
const BASIC_DELIVER: [u8; 4] = [0, 60, 0, 60];
const PROTOCOL_HEADER: &[u8] = b"AMQP";

const HEADERS: usize = 2;
const CORRELATION_ID: usize = 5;
const MESSAGE_ID: usize = 8;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Short,
    Table,
    Fixed(usize),
}

/// The properties of class basic, in wire order.
const KINDS: [Kind; 14] = {
    use Kind::{Fixed, Short, Table};
    [Short, Short, Table, Fixed(1), Fixed(1), Short, Short, Short, Short, Fixed(8), Short, Short, Short, Short]
};

/// A delivery's correlation id, as it was sent.
pub fn correlation_of(properties: &BasicProperties) -> Option<Vec<u8>> {
    match properties.headers().as_ref().and_then(|headers| headers.inner().get(PRIVATE_HEADER)) {
        Some(AMQPValue::ByteArray(bytes)) => Some(bytes.as_slice().to_vec()),
        _ => properties.correlation_id().as_ref().map(|id| id.as_str().into()),
    }
}

/// Sets a correlation id of any bytes, for a link that faces clients.
pub fn with_correlation(properties: BasicProperties, id: &[u8]) -> BasicProperties {
    match str::from_utf8(id) {
        Ok(text) => properties.with_correlation_id(short(text)),
        Err(_) => {
            let mut headers = FieldTable::default();
            headers.insert(short(PRIVATE_HEADER), AMQPValue::ByteArray(id.to_vec().into()));
            properties.with_headers(headers)
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Direction {
    Inbound,
    Outbound,
}

/// Moves the complete frames at the start of `input` to `output`, and returns their length.
pub(super) fn rewrite(direction: Direction, input: &[u8], output: &mut Vec<u8>) -> usize {
    let mut rest = input;
    while let Some((head, _)) = rest.split_first_chunk::<FRAME_HEAD>() {
        let length = match head.starts_with(PROTOCOL_HEADER) {
            true => 8,
            false => FRAME_HEAD + u32::from_be_bytes([head[3], head[4], head[5], head[6]]) as usize + 1,
        };
        let Some((frame, after)) = rest.split_at_checked(length) else { break };
        let start = output.len();
        if head[0] != HEADER_FRAME || rewrite_header(direction, frame, output).is_none() {
            output.truncate(start);
            output.extend_from_slice(frame);
        }
        if direction == Direction::Inbound && head[0] == METHOD_FRAME {
            mend_routing_key(&mut output[start + FRAME_HEAD..start + length - 1]);
        }
        rest = after;
    }
    input.len() - rest.len()
}

/// `None` leaves the frame as it is.
fn rewrite_header(direction: Direction, frame: &[u8], output: &mut Vec<u8>) -> Option<()> {
    let (head, properties) = frame[..frame.len() - 1].split_at_checked(FRAME_HEAD + CONTENT_HEAD)?;
    let mut values = read_properties(properties)?;
    let is_binary = |bytes: &&[u8]| str::from_utf8(bytes).is_err();
    let (table, message_id);
    match direction {
        Direction::Inbound => {
            table = values[CORRELATION_ID].filter(is_binary).map(private_table);
            values[HEADERS] = table.as_deref();
            // It is only ever compared with other ids, so any faithful text will do.
            message_id = values[MESSAGE_ID].filter(is_binary).map(crate::text::fingerprint);
            values[MESSAGE_ID] = message_id.as_deref().map(str::as_bytes).or(values[MESSAGE_ID]);
            for (value, kind) in values.iter_mut().zip(KINDS) {
                value.take_if(|bytes| kind == Kind::Short && is_binary(bytes));
            }
        }
        Direction::Outbound => {
            let prefix = private_table(&[]);
            let (_, id) = values[HEADERS]?.strip_prefix(&prefix[..prefix.len() - 4])?.split_at_checked(4)?;
            (values[CORRELATION_ID], values[HEADERS]) = (Some(id), None);
        }
    }
    let start = output.len();
    output.extend_from_slice(head);
    write_properties(&values, output)?;
    let size = u32::try_from(output.len() - start - FRAME_HEAD).ok()?;
    output[start + 3..start + FRAME_HEAD].copy_from_slice(&size.to_be_bytes());
    output.push(FRAME_END);
    Some(())
}

type Values<'a> = [Option<&'a [u8]>; KINDS.len()];

fn read_properties(bytes: &[u8]) -> Option<Values<'_>> {
    let (flags, mut rest) = bytes.split_first_chunk::<2>()?;
    let mut values = Values::default();
    for (at, kind) in KINDS.iter().enumerate() {
        if u16::from_be_bytes(*flags) & (0x8000 >> at) == 0 {
            continue;
        }
        let (length, body) = match kind {
            Kind::Short => rest.split_first().map(|(length, body)| (usize::from(*length), body))?,
            Kind::Table => {
                rest.split_first_chunk().map(|(length, body)| (u32::from_be_bytes(*length) as usize, body))?
            }
            Kind::Fixed(length) => (*length, rest),
        };
        let (value, after) = body.split_at_checked(length)?;
        (values[at], rest) = (Some(value), after);
    }
    Some(values)
}

fn write_properties(values: &Values, output: &mut Vec<u8>) -> Option<()> {
    let flags: u16 = (0..KINDS.len()).filter(|at| values[*at].is_some()).map(|at| 0x8000 >> at).sum();
    output.extend_from_slice(&flags.to_be_bytes());
    for (value, kind) in values.iter().zip(KINDS) {
        let Some(value) = value else { continue };
        match kind {
            Kind::Short => output.push(u8::try_from(value.len()).ok()?),
            Kind::Table => output.extend_from_slice(&u32::try_from(value.len()).ok()?.to_be_bytes()),
            Kind::Fixed(_) => {}
        }
        output.extend_from_slice(value);
    }
    Some(())
}

/// A header table whose one entry is the private header, as a byte array.
fn private_table(id: &[u8]) -> Vec<u8> {
    [&[PRIVATE_HEADER.len() as u8], PRIVATE_HEADER.as_bytes(), b"x", &(id.len() as u32).to_be_bytes(), id].concat()
}

/// A message that a `CC` header routed to us keeps its own routing key, which may be any bytes.
fn mend_routing_key(method: &mut [u8]) -> Option<()> {
    method.strip_prefix(&BASIC_DELIVER)?;
    // After the consumer tag come the delivery tag, the redelivered bit, and the exchange.
    let exchange = 4 + 1 + usize::from(*method.get(4)?) + 8 + 1;
    let key = exchange + 1 + usize::from(*method.get(exchange)?);
    let key = method.get_mut(key + 1..)?;
    if str::from_utf8(key).is_err() {
        key.fill(b'?');
    }
    Some(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn header_frame(values: &Values) -> Vec<u8> {
        let mut payload = vec![0, 60, 0, 0, 0, 0, 0, 0, 0, 0, 0, 9];
        write_properties(values, &mut payload).unwrap();
        [&[HEADER_FRAME, 0, 1][..], &(payload.len() as u32).to_be_bytes(), &payload, &[FRAME_END]].concat()
    }

    fn pass(direction: Direction, input: &[u8]) -> Vec<u8> {
        let mut output = Vec::new();
        assert_eq!(rewrite(direction, input, &mut output), input.len());
        output
    }

    #[test]
    fn a_binary_correlation_id_comes_back_and_foreign_headers_do_not() {
        let mut values = Values::default();
        values[CORRELATION_ID] = Some(b"\xFF\x00\xFE");
        values[6] = Some(b"replies");
        let clean = header_frame(&values);
        values[HEADERS] = Some(b"\x04caf\xE9V");
        values[0] = Some(b"text/\xE9");
        let inbound = pass(Direction::Inbound, &header_frame(&values));
        assert_eq!(pass(Direction::Outbound, &inbound), clean);
    }

    #[test]
    fn a_partial_frame_waits_for_its_rest() {
        let frame = header_frame(&Values::default());
        let input = [&frame[..], &frame[..frame.len() - 1]].concat();
        let mut output = Vec::new();
        assert_eq!(rewrite(Direction::Inbound, &input, &mut output), frame.len());
        assert_eq!(output, frame);
    }
}
