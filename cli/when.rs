//! Times as people type them for reservations and drains.

use fairq_common::time::When;
use jiff::civil::Time;
use jiff::tz::TimeZone;

pub const HELP: &str =
    "A TIME is a delay such as 2h, a time here such as 18:00 or '2027-01-07 09:00', or one with a zone.";

/// When something ends.
#[derive(Clone, Copy)]
pub enum End {
    Fixed(When),
    /// The first such time of day after its start.
    Clock(Time),
}

/// A time of day alone is the next such.
pub fn parse(text: &str) -> Result<When, String> {
    let text = text.trim().trim_start_matches('+');
    let local = crate::slurm::moment(text, true).map(|time| When::At(time.0));
    let either = match text {
        // 18 is more likely an hour than a delay of seconds.
        _ if text.parse::<f64>().is_ok() => Err(String::new()),
        // 18:00:00 would be a delay too.
        _ if text.contains(':') && text.parse::<fairq_common::Timestamp>().is_err() => local,
        _ => text.parse().or(local),
    };
    either.map_err(|_| HELP.into())
}

pub fn parse_end(text: &str) -> Result<End, String> {
    let clock = ["%H:%M:%S", "%H:%M"].iter().find_map(|form| Time::strptime(form, text.trim()).ok());
    clock.map_or_else(|| parse(text).map(End::Fixed), |time| Ok(End::Clock(time)))
}

impl End {
    pub fn after(self, start: Option<When>) -> Option<When> {
        let time = match self {
            Self::Fixed(when) => return Some(when),
            Self::Clock(time) => time,
        };
        let now = jiff::Timestamp::now().as_millisecond().cast_unsigned();
        let start =
            jiff::Timestamp::from_millisecond(start.map_or(now, |start| start.after(now)).cast_signed()).ok()?;
        let start = start.to_zoned_datetime(TimeZone::system());
        let day = if time > start.time() { start.date() } else { start.date().tomorrow().ok()? };
        let end = day.to_datetime(time).to_zoned_datetime(TimeZone::system()).ok()?;
        Some(When::At(end.timestamp().as_millisecond().cast_unsigned()))
    }
}

#[test]
fn delays_local_times_and_zoned_times_are_told_apart() {
    assert_eq!([parse("+2h"), parse("90s")], [Ok(When::DelayMs(7_200_000)), Ok(When::DelayMs(90_000))]);
    assert_eq!(parse("1970-01-01T02:00:00+01:00"), Ok(When::At(3_600_000)));
    let show = |when| match when {
        Some(When::At(at)) => crate::output::local_time(fairq_common::Timestamp(at)),
        other => panic!("{other:?}"),
    };
    let shown = |text| show(parse(text).ok());
    assert_eq!([shown("2027-01-07 09:00"), shown("2027-01-07")], ["2027-01-07 09:00:00", "2027-01-07 00:00:00"]);
    assert!(shown("18:00").ends_with(" 18:00:00") && shown("18:00:30").ends_with(" 18:00:30"));
    assert!(["thursdayish", "25:00", "18"].map(parse).iter().all(Result::is_err));
    let end = |text| show(parse_end(text).unwrap().after(parse("2027-01-07 09:00").ok()));
    assert_eq!([end("20:00"), end("8:00")], ["2027-01-07 20:00:00", "2027-01-08 08:00:00"]);
}
