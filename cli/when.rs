//! Times as people type them for reservations and drains.

use fairq_common::time::When;

pub const HELP: &str =
    "A TIME is a delay such as 2h, a time here such as 18:00 or '2027-01-07 09:00', or one with a zone.";

/// A time of day alone is the next such.
pub fn parse(text: &str) -> Result<When, String> {
    let text = text.trim().trim_start_matches('+');
    let local = crate::slurm::moment(text, true).map(|time| When::At(time.0));
    // 18:00:00 would be a delay too, and 90 would be no date.
    let either = if text.parse::<fairq_common::Timestamp>().is_err() && text.contains(':') {
        local
    } else {
        text.parse().or(local)
    };
    either.map_err(|_| HELP.into())
}

#[test]
fn delays_local_times_and_zoned_times_are_told_apart() {
    assert_eq!([parse("+2h"), parse("90")], [Ok(When::DelayMs(7_200_000)), Ok(When::DelayMs(90_000))]);
    assert_eq!(parse("1970-01-01T02:00:00+01:00"), Ok(When::At(3_600_000)));
    let shown = |text| match parse(text) {
        Ok(When::At(at)) => crate::output::local_time(fairq_common::Timestamp(at)),
        other => panic!("{text} gave {other:?}"),
    };
    assert_eq!([shown("2027-01-07 09:00"), shown("2027-01-07")], ["2027-01-07 09:00:00", "2027-01-07 00:00:00"]);
    assert!(shown("18:00").ends_with(" 18:00:00") && shown("18:00:30").ends_with(" 18:00:30"));
    assert!(parse("thursdayish").is_err() && parse("25:00").is_err());
}
