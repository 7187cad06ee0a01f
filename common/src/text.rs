//! Text as people save and type it.

use std::borrow::Cow;

use crate::limits;

/// Reads UTF-8 with or without a byte order mark, and the UTF-16 that Windows tools write.
pub fn decode(bytes: &[u8]) -> Result<Cow<'_, str>, String> {
    let utf16 = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        let (pairs, odd) = rest.as_chunks::<2>();
        let units: Vec<u16> = pairs.iter().map(|pair| unit(*pair)).collect();
        match String::from_utf16(&units) {
            Ok(text) if odd.is_empty() => Ok(Cow::Owned(text)),
            _ => Err("it is damaged UTF-16; save it as UTF-8".to_owned()),
        }
    };
    match bytes {
        [0xFF, 0xFE, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xFE, 0xFF, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [1..0x80, 0, 1..0x80, 0, ..] => utf16(bytes, u16::from_le_bytes),
        [0, 1..0x80, 0, 1..0x80, ..] => utf16(bytes, u16::from_be_bytes),
        _ => match str::from_utf8(bytes) {
            Ok(text) => Ok(Cow::Borrowed(text.trim_start_matches('\u{feff}'))),
            Err(error) => {
                let at = error.valid_up_to();
                Err(format!("line {} is not UTF-8 (byte 0x{:02X}); save it as UTF-8", line_at(bytes, at), bytes[at]))
            }
        },
    }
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
        Err(format!("has {:?}, which can't be the name of a variable", excerpt(name)))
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
    if !pattern.contains(['*', '?']) {
        return pattern == name;
    }
    let (pattern, name): (Vec<char>, Vec<char>) = (pattern.chars().collect(), name.chars().collect());
    let (mut p, mut n, mut star) = (0, 0, None);
    while n < name.len() {
        match (pattern.get(p), star) {
            (Some('*'), _) => (p, star) = (p + 1, Some((p + 1, n))),
            (Some(c), _) if *c == '?' || *c == name[n] => (p, n) = (p + 1, n + 1),
            (_, Some((after, from))) => (p, n, star) = (after, from + 1, Some((after, from + 1))),
            (_, None) => return false,
        }
    }
    pattern[p..].iter().all(|c| *c == '*')
}

/// Tells one text from another, in 32 characters.
pub fn fingerprint(bytes: &[u8]) -> String {
    format!("{:032x}", twox_hash::XxHash3_128::oneshot(bytes))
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
        assert_eq!(decode(&utf16[2..]).unwrap(), "a=é");
        assert_eq!(decode("\u{feff}a=é".as_bytes()).unwrap(), "a=é");
        assert_eq!(decode(b"a\nb=\xE9").unwrap_err(), "line 2 is not UTF-8 (byte 0xE9); save it as UTF-8");
    }

    #[test]
    fn patterns_match_whole_names() {
        assert!(matches("gpu-*", "gpu-12") && matches("*-1?", "gpu-12") && matches("*", ""));
        assert!(matches("*a*b", "aabab"));
        assert!(!matches("gpu-*", "cpu-1") && !matches("gpu", "gpu-1") && !matches("g?", "g"));
    }
}
