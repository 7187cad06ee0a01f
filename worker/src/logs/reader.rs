use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use fairq_common::limits;

use super::{LATEST, OLDER, PART_HEADER, part};

/// More than any header or mark needs.
const LINE_BYTES: u64 = 80;

/// An open file, and the offsets of the stream that it holds.
struct Piece {
    file: File,
    header: u64,
    start: u64,
    end: u64,
}

/// The next bytes from `offset` on, and where they start. If those at `offset` are gone, a line
/// that says so takes the offsets just before the next that were kept.
pub fn read(path: &Path, offset: u64) -> io::Result<(u64, Vec<u8>)> {
    // Newest first: a file that is opened later is then complete, and shows no false gap.
    let pieces = [open(&part(path, LATEST), true)?, open(&part(path, OLDER), true)?, open(path, false)?];
    let Some(piece) = pieces.iter().flatten().filter(|piece| piece.end > offset).min_by_key(|piece| piece.start) else {
        return Ok((offset, Vec::new()));
    };
    let (from, mut bytes) = if piece.start <= offset {
        (offset, Vec::new())
    } else {
        let from = piece.start.max(offset + LINE_BYTES);
        (from, format!("\n[fairq: {} bytes of output were cut here]\n", from - offset).into_bytes())
    };
    let mark = bytes.len();
    let length = piece.end.saturating_sub(from).min(limits::LOG_CHUNK_BYTES - mark as u64);
    bytes.resize(mark + length as usize, 0);
    piece.file.read_exact_at(&mut bytes[mark..], piece.header + from - piece.start)?;
    Ok((from - mark as u64, bytes))
}

fn open(path: &Path, has_header: bool) -> io::Result<Option<Piece>> {
    let file = match File::open(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        other => other?,
    };
    let Some((header, start)) = (if has_header { read_header(&file)? } else { Some((0, 0)) }) else { return Ok(None) };
    let end = start + file.metadata()?.len().saturating_sub(header);
    Ok(Some(Piece { file, header, start, end }))
}

/// The header's length and its offset, once it has been written.
fn read_header(file: &File) -> io::Result<Option<(u64, u64)>> {
    let mut bytes = [0; LINE_BYTES as usize];
    let length = file.read_at(&mut bytes, 0)?;
    let text = String::from_utf8_lossy(&bytes[..length]);
    let parse = |(line, _): (&str, &str)| Some((line.len() as u64 + 2, line.strip_prefix(PART_HEADER)?.parse().ok()?));
    Ok(text.split_once("]\n").and_then(parse))
}
