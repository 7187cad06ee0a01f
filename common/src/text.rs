//! Text as people save and type it.

use std::borrow::Cow;

use encoding_rs::{Encoding, UTF_8};
use wildmatch::WildMatch;

use crate::limits;

/// How zlib, gzip, zip, bzip2, zstd and pickle start.
const PACKED: [&[u8]; 9] =
    [b"\x78\x9c", b"\x78\xda", b"\x78\x01", b"\x1f\x8b", b"PK\x03", b"BZh", b"\x28\xb5\x2f", b"\x80\x04", b"\x80\x05"];

/// Reads UTF-8, or the UTF-16 with a byte order mark that Windows tools write.
pub fn decode(bytes: &[u8]) -> Result<Cow<'_, str>, String> {
    let cause = match UTF_8.decode(bytes) {
        (text, ..) if text.chars().take(2).any(|c| c == '\0') => {
            "it has NUL bytes, as UTF-16 without a byte order mark does".to_owned()
        }
        // A tool that adds a mark may not have seen that there was one.
        (Cow::Borrowed(text), _, false) => return Ok(text.trim_start_matches('\u{feff}').into()),
        (text, _, false) => return Ok(text),
        _ if PACKED.iter().any(|start| bytes.starts_with(start)) => {
            return Err(
                "it is compressed or pickled, as by zlib, gzip or a workbook's format; give it as plain text".into()
            );
        }
        (_, encoding, true) if encoding != UTF_8 => "it is damaged UTF-16".to_owned(),
        _ => {
            let at = Encoding::utf8_valid_up_to(bytes);
            format!("line {} is not UTF-8 (byte 0x{:02X})", line_at(bytes, at), bytes[at])
        }
    };
    Err(format!("{cause}; save it as UTF-8"))
}

/// Turns Windows and old Mac line ends into `\n`. A lone `\r` is kept in a text that has `\n`s.
pub fn unix_lines(text: &str) -> String {
    if text.contains('\n') { text.replace("\r\n", "\n") } else { text.replace('\r', "\n") }
}

/// The line, from 1, that holds the byte at `offset`.
pub fn line_at(text: impl AsRef<[u8]>, offset: usize) -> usize {
    text.as_ref().iter().take(offset).filter(|byte| **byte == b'\n').count() + 1
}

/// The start of `text`, short enough to quote in a message.
pub fn excerpt(text: &str) -> String {
    shorten(text, 60)
}

/// Like [`excerpt`], for an object's key. A key such as `TOKEN=abc` holds a value, which is left out.
pub fn key_excerpt(key: &str) -> String {
    match key.find(['=', ':']) {
        Some(at) if at + 1 < key.len() => excerpt(&format!("{}…", &key[..=at])),
        _ => excerpt(key),
    }
}

pub fn shorten(text: &str, bytes: usize) -> String {
    if text.len() <= bytes {
        return text.to_owned();
    }
    format!("{}…", &text[..text.floor_char_boundary(bytes.saturating_sub('…'.len_utf8()))])
}

/// `; did you mean "gpus"?` if one of `known` is close to `word`.
pub fn suggestion<'a>(word: &str, known: impl IntoIterator<Item = &'a str>) -> Option<String> {
    let word = excerpt(word).to_lowercase();
    known
        .into_iter()
        .map(|candidate| (strsim::jaro_winkler(&word, &candidate.to_lowercase()), candidate))
        .filter(|(likeness, _)| *likeness > 0.7)
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map(|(_, candidate)| format!("; did you mean {candidate:?}?"))
}

/// Checks the name of a user, worker, queue, group, function or resource.
pub fn check_name(name: &str) -> Result<(), String> {
    check_line(name, limits::NAME_BYTES)?;
    if name.trim() != name {
        return Err("starts or ends with a space".into());
    }
    Ok(())
}

/// Checks that `text` is one line of at most `bytes`.
pub fn check_line(text: &str, bytes: usize) -> Result<(), String> {
    if text.is_empty() {
        Err("is empty".into())
    } else if text.len() > bytes {
        Err(format!("is {} bytes long, and the limit is {bytes}", text.len()))
    } else if text.chars().any(char::is_control) {
        Err("holds a control character".into())
    } else {
        Ok(())
    }
}

/// Checks one entry of a task's environment.
pub fn check_variable(name: &str, value: &str) -> Result<(), String> {
    if name.is_empty() || name.contains(['=', '\0']) {
        Err(format!("has {:?}, which can't be the name of a variable", key_excerpt(name)))
    } else if value.contains('\0') {
        Err(format!("has a NUL character in {}", excerpt(name)))
    } else if name.len() + 1 + value.len() > limits::ARGUMENT_BYTES {
        Err(format!("has {}, which is longer than the 128 KiB that Linux allows", excerpt(name)))
    } else {
        Ok(())
    }
}

/// Whether `name` matches `pattern`, where `*` is any text and `?` any one character.
pub fn matches(pattern: &str, name: &str) -> bool {
    if pattern.contains(['*', '?']) { WildMatch::new(pattern).matches(name) } else { pattern == name }
}

/// Tells one text from another, in 32 characters.
pub fn fingerprint(bytes: &[u8]) -> String {
    format!("{:032x}", twox_hash::XxHash3_128::oneshot(bytes))
}

/// Quotes a word for a shell.
pub fn shell_word(word: &str) -> String {
    format!("'{}'", word.replace('\'', r"'\''"))
}

/// `1 worker`, `3 workers`.
pub fn count(n: u64, noun: &str) -> String {
    format!("{n} {noun}{}", if n == 1 { "" } else { "s" })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn windows_encodings_read_like_utf8() {
        let utf16: Vec<u8> = "\u{feff}a=é".encode_utf16().flat_map(u16::to_le_bytes).collect();
        assert_eq!(decode(&utf16).unwrap(), "a=é");
        assert_eq!(decode(&utf16[..5]).unwrap_err(), "it is damaged UTF-16; save it as UTF-8");
        assert_eq!(decode("\u{feff}a=é".as_bytes()).unwrap(), "a=é");
        assert_eq!(decode(b"a\nb=\xE9").unwrap_err(), "line 2 is not UTF-8 (byte 0xE9); save it as UTF-8");
    }

    #[test]
    fn utf16_without_its_mark_is_refused_with_the_remedy() {
        for bytes in [&b"a\0=\0b\0"[..], b"\0a\0=\0b", b"a\0=\0\xE9\0"] {
            let error = decode(bytes).unwrap_err();
            assert_eq!(error, "it has NUL bytes, as UTF-16 without a byte order mark does; save it as UTF-8");
        }
    }

    #[test]
    fn patterns_match_whole_names() {
        assert!(matches("gpu-*", "gpu-12") && matches("*-1?", "gpu-12") && matches("*", ""));
        assert!(matches("*a*b", "aabab"));
        assert!(!matches("gpu-*", "cpu-1") && !matches("gpu", "gpu-1") && !matches("g?", "g"));
    }
}
