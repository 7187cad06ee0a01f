//! Trace files as they come: gzipped or not, and in any of the usual encodings.

use std::io::Read;

use fairq_common::text;

/// The limit on an unpacked trace.
const BYTES: u64 = 2 << 30;

pub fn text_of(bytes: &[u8]) -> Result<String, String> {
    let mut unpacked = Vec::new();
    if bytes.starts_with(&[0x1F, 0x8B]) {
        let mut reader = flate2::read::MultiGzDecoder::new(bytes).take(BYTES);
        reader.read_to_end(&mut unpacked).map_err(|error| format!("it is damaged gzip: {error}"))?;
        if reader.limit() == 0 {
            return Err("it unpacks to more than the limit of 2GiB".into());
        }
        return text::decode(&unpacked).map(|text| text::unix_lines(&text));
    }
    text::decode(bytes).map(|text| text::unix_lines(&text))
}
