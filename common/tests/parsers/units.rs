use fairq_common::limits;
use fairq_common::units::{self, parse_cpus, parse_duration, parse_size};
use proptest::prelude::*;
use proptest::sample::select;

const SIZES: &[(&str, u64)] = &[
    ("B", 1),
    ("K", 1 << 10),
    ("KiB", 1 << 10),
    ("kB", 1000),
    ("Mi", 1 << 20),
    ("MB", 1_000_000),
    ("G", 1 << 30),
    ("GiB", 1 << 30),
    ("GB", 1_000_000_000),
];

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn exact_sizes_and_durations_read_back(number in 1..=limits::SIZE, shift in 0..46u32, ms in 0..=limits::DURATION_MS) {
        let bytes = (number >> shift << shift).max(1);
        prop_assert_eq!(parse_size(&units::exact_size(bytes)), Ok(bytes));
        prop_assert_eq!(parse_duration(&units::exact_duration(ms >> shift)), Ok(ms >> shift));
    }

    #[test]
    fn a_size_reads_the_same_in_any_case_and_spacing(number in 1..60_000u64, (unit, scale) in select(SIZES), gap in " {0,2}") {
        for unit in [unit.to_owned(), unit.to_lowercase(), unit.to_uppercase()] {
            prop_assert_eq!(parse_size(&format!("{gap}{number}{gap}{unit}{gap}")), Ok(number * scale));
        }
    }

    #[test]
    fn every_spelling_of_a_duration_agrees(d in 0..3000u64, h in 0..24u64, m in 0..60u64, s in 0..60u64) {
        let seconds = ((d * 24 + h) * 60 + m) * 60 + s;
        for text in [
            format!("{seconds}"),
            format!("{d}d{h}h{m}m{s}s"),
            format!("{d} Days {h} HOURS {m} min {s} sec"),
            format!("{d}-{h:02}:{m:02}:{s:02}"),
            format!("{}:{m:02}:{s:02}", d * 24 + h),
        ] {
            prop_assert_eq!(parse_duration(&text), Ok(seconds * 1000), "{}", text);
        }
    }

    #[test]
    fn cores_read_back(thousandths in 1..=limits::CPUS * units::CORE) {
        prop_assert_eq!(parse_cpus(&units::cores(thousandths).to_string()), Ok(thousandths));
    }

    #[test]
    fn bare_negative_and_comma_sizes_are_refused_with_the_cause(number in 1..1000u64) {
        for (text, cause) in [(format!("{number}"), "no unit"), (format!("-{number}G"), "negative"), (format!("{number},5G"), "comma")] {
            prop_assert!(parse_size(&text).unwrap_err().contains(cause), "{}", text);
        }
    }

    #[test]
    fn any_text_is_refused_or_within_the_limits(text in r"[-+]?[0-9.:,e]{0,25} ?(\PC{0,3}|[kmgtKMGT]i?[bB]?|[smhdw]|inf|NaN)") {
        prop_assert!(parse_size(&text).ok().is_none_or(|bytes| (1..=limits::SIZE).contains(&bytes)));
        prop_assert!(parse_duration(&text).ok().is_none_or(|ms| ms <= limits::DURATION_MS));
        prop_assert!(parse_cpus(&text).ok().is_none_or(|cpus| (1..=limits::CPUS * units::CORE).contains(&cpus)));
    }
}
