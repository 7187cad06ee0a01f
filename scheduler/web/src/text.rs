//! How values are written in pages.

use std::fmt::{self, Write};

use askama::filters::{Escaper, Html};
use fairq_common::{Timestamp, units};

/// The templates' escaper. Beyond HTML's own marks, it spells out the characters that can't be seen
/// or that turn text around, so that no name can pass for another.
#[derive(Clone, Copy)]
pub struct Visible;

impl Escaper for Visible {
    fn write_escaped_str<W: Write>(&self, mut out: W, text: &str) -> fmt::Result {
        let mut start = 0;
        for (at, hidden) in text.match_indices(is_hidden) {
            Html.write_escaped_str(&mut out, &text[start..at])?;
            write!(out, "{}", hidden.escape_unicode())?;
            start = at + hidden.len();
        }
        Html.write_escaped_str(out, &text[start..])
    }
}

fn is_hidden(c: char) -> bool {
    match c {
        '\n' | '\r' | '\t' => false,
        '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' => true,
        _ => c.is_control(),
    }
}

/// Whether a form would send this text back as it is.
pub fn is_visible(text: &str) -> bool {
    !text.contains(|c| c == '\r' || is_hidden(c))
}

/// The same JSON, with nothing in it that a page would spell out.
pub fn with_json_escapes(json: &str) -> String {
    json.chars().map(|c| if is_hidden(c) { format!("\\u{:04x}", u32::from(c)) } else { c.into() }).collect()
}

pub fn now() -> u64 {
    let since = std::time::SystemTime::now().duration_since(std::time::UNIX_EPOCH);
    since.map_or(0, |since| since.as_millis() as u64)
}

/// `part` of `whole` in percent, to a tenth, and at most 100.
pub fn percent(part: f64, whole: f64) -> f64 {
    if whole > 0.0 && part > 0.0 { (part / whole * 1000.0).round().min(1000.0) / 10.0 } else { 0.0 }
}

/// A duration to the second, or to the millisecond if it is less.
pub fn span(ms: u64) -> String {
    units::duration(if ms < 1000 { ms } else { ms - ms % 1000 })
}

/// These are methods so that templates can call them on values and references alike.
pub trait Amount {
    fn amount(&self) -> f64;

    /// `12,345`, or `1.25`.
    fn number(&self) -> String {
        let amount = self.amount();
        if amount < 100.0 {
            let scale = if amount < 0.1 { 1000.0 } else { 100.0 };
            return ((amount * scale).round() / scale + 0.0).to_string();
        }
        let digits = format!("{amount:.0}");
        let groups = digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy);
        groups.collect::<Vec<_>>().join(",")
    }

    /// `1 card`, `1.5 cards`.
    fn of(&self, noun: &str) -> String {
        let number = self.number();
        format!("{number} {noun}{}", if number == "1" { "" } else { "s" })
    }

    fn size(&self) -> String {
        units::size(self.amount() as u64)
    }

    /// A ratio as `12%`, or `0.4%`.
    fn ratio(&self) -> String {
        let percent = percent(self.amount(), 1.0);
        format!("{}%", if percent < 10.0 { percent } else { percent.round() })
    }
}

impl Amount for f64 {
    fn amount(&self) -> f64 {
        *self
    }
}

impl Amount for u64 {
    fn amount(&self) -> f64 {
        *self as f64
    }
}

impl Amount for usize {
    fn amount(&self) -> f64 {
        *self as f64
    }
}

pub trait Moment {
    /// `5m ago`, or `in 2h`.
    fn relative(&self) -> String;
}

impl Moment for Timestamp {
    fn relative(&self) -> String {
        let ms = now().abs_diff(self.0);
        let unit = [86_400_000, 3_600_000, 60_000].into_iter().find(|unit| ms >= *unit).unwrap_or(1000);
        match units::duration(ms - ms % unit) {
            _ if ms < 2000 => "now".into(),
            span if self.0 > now() => format!("in {span}"),
            span => format!("{span} ago"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn markup_and_terminal_escapes_stay_text() {
        let mut out = String::new();
        Visible.write_escaped_str(&mut out, "<b a='\"'>\x1b[2J\u{202e}é\n").unwrap();
        assert_eq!(out, "&#60;b a=&#39;&#34;&#39;&#62;\\u{1b}[2J\\u{202e}é\n");
    }

    #[test]
    fn numbers_are_grouped_and_rounded() {
        assert_eq!([1_234_567.0, 999.6, 1.256, -0.0].map(|n| n.number()), ["1,234,567", "1,000", "1.26", "0"]);
        assert_eq!([0.004, 0.126, f64::NAN].map(|n| n.ratio()), ["0.4%", "13%", "0%"]);
        assert_eq!([1.0, 1.5].map(|n| n.of("card")), ["1 card", "1.5 cards"]);
    }
}
