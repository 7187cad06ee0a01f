//! Keeps the passwords in URLs out of messages and out of `ps`, whatever the URL's scheme is.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::ops::Range;

/// Messages show the form of a URL with this word.
const PLACEHOLDER: &[u8] = b"PASSWORD";

/// A message with the password of each URL in it blanked. A URL ends at a space.
pub fn blanked(message: &str) -> String {
    let mut bytes = message.as_bytes().to_vec();
    bytes.split_mut(u8::is_ascii_whitespace).for_each(blank);
    String::from_utf8_lossy(&bytes).into_owned()
}

/// Blanks the passwords among this process's arguments, which anyone can read in `/proc`. Afterwards
/// the process reads its arguments blanked too.
pub fn blank_in_arguments() -> io::Result<()> {
    let has_password = std::env::args_os().any(|argument| !find(argument.as_encoded_bytes()).is_empty());
    if has_password { blank_in_memory(48) } else { Ok(()) }
}

/// Like [`blank_in_arguments`], for the variables that this process was started with.
pub fn blank_in_environment() -> io::Result<()> {
    blank_in_memory(50)
}

/// The strings lie between the addresses in this field of `/proc/self/stat` and in the next.
fn blank_in_memory(field: usize) -> io::Result<()> {
    let stat = fs::read("/proc/self/stat")?;
    // The second field is the process's name, which may hold anything and ends with a bracket.
    let from_third = String::from_utf8_lossy(stat.rsplit(|byte| *byte == b')').next().unwrap_or_default());
    let mut addresses = from_third.split_ascii_whitespace().skip(field - 3).map(str::parse::<u64>);
    let (Some(Ok(start)), Some(Ok(end))) = (addresses.next(), addresses.next()) else {
        return Err(io::Error::other("/proc/self/stat doesn't say where they are"));
    };
    let mut memory = File::options().read(true).write(true).open("/proc/self/mem")?;
    let mut strings = vec![0; end.saturating_sub(start) as usize];
    memory.seek(SeekFrom::Start(start))?;
    memory.read_exact(&mut strings)?;
    strings.split_mut(|byte| *byte == 0).for_each(blank);
    memory.seek(SeekFrom::Start(start))?;
    memory.write_all(&strings)
}

fn blank(text: &mut [u8]) {
    for password in find(text) {
        text[password].fill(b'*');
    }
}

/// A password may hold any sign, so it reaches to the last `@` before the next URL.
fn find(text: &[u8]) -> Vec<Range<usize>> {
    let marks = text.windows(3).enumerate().filter(|(_, signs)| signs == b"://");
    let starts: Vec<usize> = marks.map(|(at, _)| at + 3).chain([text.len()]).collect();
    let password = |bounds: &[usize]| {
        let url = &text[bounds[0]..bounds[1]];
        let at = url.iter().rposition(|byte| *byte == b'@')?;
        let start = url[..at].iter().position(|byte| *byte == b':')? + 1;
        (&url[start..at] != PLACEHOLDER).then(|| bounds[0] + start..bounds[0] + at)
    };
    starts.windows(2).filter_map(password).collect()
}

#[test]
fn only_passwords_are_blanked() {
    for (text, expected) in [
        ("--amqp=amqp://u:a,b@one:1/,AMQPS://u:c@d@two", "--amqp=amqp://u:***@one:1/,AMQPS://u:***@two"),
        ("amqp://host:5672,amqp://u:pw@other", "amqp://host:5672,amqp://u:**@other"),
        ("URL=redis://:pw@host", "URL=redis://:**@host"),
        ("MAIL=to:ana@lab", "MAIL=to:ana@lab"),
        ("redis+sentinel://:pw@a:1,b:2/main", "redis+sentinel://:**@a:1,b:2/main"),
        ("'rediss+sentinel://u:é/#@a' or http://admin:pw@b", "'rediss+sentinel://u:****@a' or http://admin:**@b"),
        ("write amqp://USER:PASSWORD@HOST; encode any @", "write amqp://USER:PASSWORD@HOST; encode any @"),
    ] {
        assert_eq!(blanked(text), expected);
    }
}
