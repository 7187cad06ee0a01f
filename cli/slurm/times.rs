//! Times and spans, as Slurm reads and writes them.

use std::sync::LazyLock;

use fairq_common::Timestamp;
use jiff::civil::{Date, DateTime, Time};
use jiff::tz::TimeZone;
use jiff::{SignedDuration, ZonedDateTime};

static ZONE: LazyLock<TimeZone> = LazyLock::new(TimeZone::system);
static FORMAT: LazyLock<String> = LazyLock::new(|| {
    let own = super::variable("SLURM_TIME_FORMAT").filter(|format| format.contains('%'));
    own.unwrap_or("%Y-%m-%dT%H:%M:%S".into())
});

/// Reads a limit, which is rounded up to minutes. Gives its seconds, unless it is no limit.
pub fn limit(text: &str) -> Result<Option<u64>, String> {
    if ["-1", "infinite", "unlimited"].contains(&text.to_lowercase().as_str()) {
        return Ok(None);
    }
    let read = || {
        let number = |text: &str| text.parse::<u32>().ok().map(u64::from);
        let (days, clock) = text.split_once('-').map_or((None, text), |(days, clock)| (Some(days), clock));
        Some(match (days, &clock.split(':').map(number).collect::<Option<Vec<_>>>()?[..]) {
            (None, [minutes]) => minutes * 60,
            (None, [minutes, seconds]) => minutes * 60 + seconds,
            (days, parts) if parts.len() <= 3 => {
                number(days.unwrap_or("0"))? * 86_400
                    + parts.iter().zip([3600, 60, 1]).map(|(n, unit)| n * unit).sum::<u64>()
            }
            _ => return None,
        })
    };
    let seconds = read().ok_or("is not MINUTES, M:S, H:M:S, D-H, D-H:M or D-H:M:S")?;
    Ok((seconds > 0).then_some(seconds.next_multiple_of(60)))
}

/// A time of day alone is today's, or with `is_ahead` the next such.
pub fn moment(text: &str, is_ahead: bool) -> Result<Timestamp, String> {
    let (text, now) = (text.to_lowercase(), ZonedDateTime::now());
    let read = || {
        if let Some(offset) = text.strip_prefix("now") {
            let (number, unit) = offset.split_at(offset.find(char::is_alphabetic).unwrap_or(offset.len()));
            let units = [("seconds", 1), ("minutes", 60), ("hours", 3600), ("days", 86_400), ("weeks", 604_800)];
            let (_, unit) = units.iter().find(|(name, _)| name.starts_with(unit))?;
            let count = if number.is_empty() { 0 } else { number.parse::<i32>().ok()? };
            return now.checked_add(SignedDuration::from_secs(i64::from(count) * unit)).ok();
        }
        let named = [("midnight", 0), ("noon", 12), ("fika", 15), ("teatime", 16)].into_iter().find(|it| it.0 == text);
        let clock = ["%H:%M:%S", "%H:%M", "%I:%M%p", "%I%p"].iter().find_map(|form| Time::strptime(form, &text).ok());
        let local = match (text.as_str(), named.map(|(_, hour)| Time::constant(hour, 0, 0, 0)).or(clock)) {
            ("today", _) => now.date().into(),
            ("tomorrow", _) => now.date().tomorrow().ok()?.into(),
            (_, Some(time)) if is_ahead && time < now.time() => now.date().tomorrow().ok()?.to_datetime(time),
            (_, Some(time)) => now.date().to_datetime(time),
            _ => {
                let with_year = format!("{text}/{:02}", now.year() % 100);
                let day = [("%m/%d/%y", &text), ("%m%d%y", &text), ("%m/%d/%y", &with_year)];
                let day = day.into_iter().find_map(|(form, text)| Date::strptime(form, text).ok());
                day.map(DateTime::from).or_else(|| text.parse().ok())?
            }
        };
        local.to_zoned_datetime(ZONE.clone()).ok()
    };
    let time = read().ok_or("is no time, such as 2027-01-31T16:00, 16:00, tomorrow or now+2hours")?;
    Ok(Timestamp(time.timestamp().as_millisecond().max(0) as u64))
}

pub fn now() -> Timestamp {
    Timestamp(jiff::Timestamp::now().as_millisecond() as u64)
}

/// In seconds. Without an end it counts until now.
pub fn elapsed(start: Option<Timestamp>, end: Option<Timestamp>) -> u64 {
    start.map_or(0, |start| (end.unwrap_or_else(now).0 / 1000).saturating_sub(start.0 / 1000))
}

pub fn written(Timestamp(ms): Timestamp) -> String {
    let time = jiff::Timestamp::from_millisecond(ms as i64).unwrap_or_default().to_zoned_datetime(ZONE.clone());
    jiff::fmt::strtime::format(FORMAT.as_str(), &time).unwrap_or_else(|_| time.datetime().to_string())
}

/// The line with which a long listing begins.
pub fn heading() -> String {
    ZonedDateTime::now().strftime("%a %b %d %H:%M:%S %Y").to_string()
}

/// As sacct has it: `00:05:00`.
pub fn span(seconds: u64) -> String {
    let days = if seconds >= 86_400 { format!("{}-", seconds / 86_400) } else { String::new() };
    format!("{days}{:02}:{:02}:{:02}", seconds / 3600 % 24, seconds / 60 % 60, seconds % 60)
}

/// As squeue has it: `5:00`.
pub fn short_span(seconds: u64) -> String {
    match seconds {
        ..3600 => format!("{}:{:02}", seconds / 60, seconds % 60),
        _ => span(seconds).trim_start_matches('0').into(),
    }
}
