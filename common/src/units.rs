//! Sizes, durations and cores, as people write them.
//!
//! An error continues a sentence that names the place and the value: `memory is "16", which` …
//! The units are fairq's own (`G` is 2^30 but `GB` is 10^9, and Slurm's `2-12:00:00` is a
//! duration), so no crate reads them.

use crate::limits;
use crate::time::DAY_MS;

pub const MIB: u64 = 1 << 20;
pub const GIB: u64 = 1 << 30;
/// Cores are counted in thousandths.
pub const CORE: u64 = 1000;

/// Reads a size into bytes.
pub fn parse_size(text: &str) -> Result<u64, String> {
    let (number, unit) = split_number(text.trim())?;
    let unit = unit.trim().to_ascii_lowercase();
    let power = |letter: &str| ["k", "m", "g", "t"].iter().position(|known| *known == letter);
    let scale = match unit.split_at_checked(1) {
        _ if unit.is_empty() => return Err(format!("has no unit; write {number}GiB or {number}MiB")),
        Some(("b", "")) => Some(1.0),
        Some((letter, "" | "i" | "ib")) => power(letter).map(|p| 1024f64.powi(p as i32 + 1)),
        Some((letter, "b")) => power(letter).map(|p| 1000f64.powi(p as i32 + 1)),
        _ => None,
    };
    let scale = scale.ok_or("has an unknown unit; use MiB, GiB, TiB, MB, GB or TB")?;
    match (number * scale).round() as u64 {
        0 => Err("must be more than zero".into()),
        bytes if bytes > limits::SIZE => Err(format!("is above the limit of {}", size(limits::SIZE))),
        bytes => Ok(bytes),
    }
}

/// Reads a duration into milliseconds. A bare number is seconds.
pub fn parse_duration(text: &str) -> Result<u64, String> {
    let text = text.trim();
    let ms = if text.starts_with('-') {
        return Err("is negative".into());
    } else if text.contains(':') {
        clock_duration(text)?
    } else if let Ok((seconds, "")) = split_number(text) {
        seconds * 1000.0
    } else {
        spelled_duration(text)?
    };
    match ms.round() as u64 {
        ms if ms > limits::DURATION_MS => Err("is above the limit of ten years".into()),
        ms => Ok(ms),
    }
}

pub fn parse_positive_duration(text: &str) -> Result<u64, String> {
    match parse_duration(text)? {
        0 => Err("must be more than zero".into()),
        ms => Ok(ms),
    }
}

/// Reads a number of cores into thousandths.
pub fn parse_cpus(text: &str) -> Result<u64, String> {
    match text.trim().parse::<f64>() {
        Ok(cores) if (0.001..=limits::CPUS as f64).contains(&cores) => Ok((cores * CORE as f64).round() as u64),
        _ => Err(format!("is not a number of cores from 0.001 to {}", limits::CPUS)),
    }
}

const DURATION_FORMS: &str = "is not a duration such as 90s, 1h 30m, 2d, 1:30:00 or 2-12:00:00";

fn clock_duration(text: &str) -> Result<f64, String> {
    let (days, clock) = text.split_once('-').unwrap_or(("0", text));
    let part = |digits: &str| digits.parse::<u32>().map(f64::from).map_err(|_| DURATION_FORMS);
    match clock.split(':').collect::<Vec<_>>()[..] {
        [hours, minutes, seconds] => {
            let (minutes, seconds) = (part(minutes)?, part(seconds)?);
            if minutes >= 60.0 || seconds >= 60.0 {
                return Err("has more than 59 minutes or seconds".into());
            }
            Ok((((part(days)? * 24.0 + part(hours)?) * 60.0 + minutes) * 60.0 + seconds) * 1000.0)
        }
        [_, _] => Err("could be hours or minutes; write all three parts, as in 1:30:00".into()),
        _ => Err(DURATION_FORMS.into()),
    }
}

fn spelled_duration(mut text: &str) -> Result<f64, String> {
    let mut total = 0.0;
    loop {
        let (number, rest) = split_number(text).map_err(|_| DURATION_FORMS)?;
        let rest = rest.trim_start();
        let (unit, rest) = rest.split_at(rest.find(|c: char| !c.is_ascii_alphabetic()).unwrap_or(rest.len()));
        let scale = match unit.to_ascii_lowercase().as_str() {
            "ms" => 1,
            "s" | "sec" | "secs" | "second" | "seconds" => 1000,
            "m" | "min" | "mins" | "minute" | "minutes" => 60_000,
            "h" | "hr" | "hrs" | "hour" | "hours" => 3_600_000,
            "d" | "day" | "days" => DAY_MS,
            "w" | "week" | "weeks" => 7 * DAY_MS,
            _ => return Err(DURATION_FORMS.into()),
        };
        total += number * scale as f64;
        text = rest.trim_start();
        if text.is_empty() {
            return Ok(total);
        }
    }
}

fn split_number(text: &str) -> Result<(f64, &str), String> {
    let end = text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len());
    match text[..end].parse() {
        _ if text.starts_with('-') => Err("is negative".into()),
        Ok(_) if text[end..].starts_with(',') => Err("has a comma; write 1.5 or 1500".into()),
        Ok(number) => Ok((number, &text[end..])),
        Err(_) => Err("doesn't start with a number".into()),
    }
}

/// Bytes for people, to one decimal: `9.6GiB`.
pub fn size(bytes: u64) -> String {
    let power = (bytes.max(1).ilog2() / 10).min(4);
    let value = (bytes as f64 / (1u64 << (10 * power)) as f64 * 10.0).round() / 10.0;
    format!("{value}{}", ["B", "KiB", "MiB", "GiB", "TiB"][power as usize])
}

/// A size that reads back exactly.
pub fn exact_size(bytes: u64) -> String {
    let power = (bytes.trailing_zeros() / 10).min(4);
    format!("{}{}", bytes >> (10 * power), ["B", "KiB", "MiB", "GiB", "TiB"][power as usize])
}

/// A duration for people, in its two largest units: `1h 30m`.
pub fn duration(ms: u64) -> String {
    match ms {
        1000..60_000 => format!("{}s", (ms / 100) as f64 / 10.0),
        60_000..3_600_000 => exact_duration(ms - ms % 1000),
        3_600_000..DAY_MS => exact_duration(ms - ms % 60_000),
        DAY_MS.. => exact_duration(ms - ms % 3_600_000),
        _ => exact_duration(ms),
    }
}

/// A duration that reads back exactly.
pub fn exact_duration(mut ms: u64) -> String {
    let mut parts = Vec::new();
    for (unit, scale) in [("d", DAY_MS), ("h", 3_600_000), ("m", 60_000), ("s", 1000), ("ms", 1)] {
        if ms >= scale {
            parts.push(format!("{}{unit}", ms / scale));
            ms %= scale;
        }
    }
    if parts.is_empty() { "0s".into() } else { parts.join(" ") }
}

/// Thousandths as cores.
pub fn cores(thousandths: u64) -> f64 {
    thousandths as f64 / CORE as f64
}
