//! Publishes properties that other client libraries allow and lapin can't write.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpStream};

use lapin::uri::AMQPUri;

use super::{Cluster, DEADLINE};

/// None of these need be UTF-8.
#[derive(Clone, Default)]
pub struct RawProperties {
    /// Names, with string values.
    pub headers: Vec<(Vec<u8>, Vec<u8>)>,
    /// How many tables deep one further header is.
    pub nesting: usize,
    pub correlation_id: Option<Vec<u8>>,
    pub reply_to: Option<Vec<u8>>,
    pub message_id: Option<Vec<u8>>,
}

impl Cluster {
    /// Publishes to the cluster's exchange, and waits for the broker's confirmation.
    pub fn publish_raw(&self, key: &str, body: impl AsRef<[u8]>, properties: &RawProperties) {
        let (body, uri) = (body.as_ref(), self.amqp_url().parse::<AMQPUri>().unwrap());
        let login = format!("\0{}\0{}", uri.authority.userinfo.username, uri.authority.userinfo.password);
        let mut wire = Wire(TcpStream::connect((Ipv4Addr::LOCALHOST, uri.authority.port)).unwrap());
        wire.0.set_read_timeout(Some(DEADLINE)).unwrap();
        wire.0.write_all(b"AMQP\0\0\x09\x01").unwrap();
        wire.expect([10, 10]);
        wire.method(0, [10, 11], &[&long(b""), &short(b"PLAIN"), &long(login.as_bytes()), &short(b"en_US")]);
        let tuning = wire.expect([10, 30]);
        wire.method(0, [10, 31], &[&tuning]);
        wire.method(0, [10, 40], &[&short(b"/"), &[0, 0]]);
        wire.expect([10, 41]);
        wire.method(1, [20, 10], &[&[0]]);
        wire.expect([20, 11]);
        wire.method(1, [85, 10], &[&[0]]);
        wire.expect([85, 11]);
        wire.method(1, [60, 40], &[&[0, 0], &short(self.namespace.as_bytes()), &short(key.as_bytes()), &[1]]);
        wire.frame(2, 1, &[&[0, 60, 0, 0], &(body.len() as u64).to_be_bytes()[..], &properties.encode()].concat());
        for chunk in body.chunks(4000) {
            wire.frame(3, 1, chunk);
        }
        wire.expect([60, 80]);
    }
}

impl RawProperties {
    fn encode(&self) -> Vec<u8> {
        let mut table: Vec<u8> =
            self.headers.iter().flat_map(|(name, value)| [short(name), vec![b'S'], long(value)].concat()).collect();
        table.extend((0..self.nesting).fold(Vec::new(), |inner, _| [short(b"in"), vec![b'F'], long(&inner)].concat()));
        let fields = [
            (13, (!table.is_empty()).then(|| long(&table))),
            (10, self.correlation_id.as_deref().map(short)),
            (9, self.reply_to.as_deref().map(short)),
            (7, self.message_id.as_deref().map(short)),
        ];
        let flags: u16 = fields.iter().filter(|(_, value)| value.is_some()).map(|(bit, _)| 1 << bit).sum();
        flags.to_be_bytes().into_iter().chain(fields.into_iter().filter_map(|(_, value)| value).flatten()).collect()
    }
}

struct Wire(TcpStream);

impl Wire {
    fn method(&mut self, channel: u8, [class, method]: [u8; 2], arguments: &[&[u8]]) {
        self.frame(1, channel, &[vec![0, class, 0, method], arguments.concat()].concat());
    }

    fn frame(&mut self, kind: u8, channel: u8, payload: &[u8]) {
        self.0.write_all(&[vec![kind, 0, channel], long(payload), vec![0xCE]].concat()).unwrap();
    }

    /// Reads one frame, which must be this method, and gives its arguments.
    fn expect(&mut self, [class, method]: [u8; 2]) -> Vec<u8> {
        let mut head = [0; 7];
        self.0.read_exact(&mut head).unwrap();
        let mut payload = vec![0; u32::from_be_bytes(head[3..].try_into().unwrap()) as usize + 1];
        self.0.read_exact(&mut payload).unwrap();
        assert!(payload.starts_with(&[0, class, 0, method]), "the broker sent {}", payload.escape_ascii());
        payload[4..payload.len() - 1].to_vec()
    }
}

fn short(bytes: &[u8]) -> Vec<u8> {
    [&[u8::try_from(bytes.len()).unwrap()], bytes].concat()
}

fn long(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u32).to_be_bytes(), bytes].concat()
}
