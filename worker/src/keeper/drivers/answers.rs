//! Tells a function's answers from its other output.
//!
//! A line that looks meant as an answer, but isn't one, fails the call. Logging it would leave the
//! call waiting for ever.

use std::collections::BTreeMap;

use fairq_common::reason::Code;
use fairq_common::{Json, Reason, limits, text, units};
use serde_json::value::RawValue;

const PROGRESS_BYTES: usize = 4 << 10;
const ERROR_BYTES: usize = 2 << 10;
/// Leaves room for the spaces that a result of the largest size may be written with.
const LINE_BYTES: usize = 4 * limits::RESULT_BYTES;
const FIELDS: [&str; 4] = ["id", "result", "error", "progress"];

#[derive(Debug, PartialEq)]
pub enum Answer {
    Result(Json),
    Error(Reason),
    /// The call fails, and the process must be replaced.
    Broken(Reason),
}

pub struct AnswerParser {
    first_id: u64,
    id: u64,
    /// The current line from its first `{` on. What came before has gone to the log.
    held: Vec<u8>,
    /// Some of the current line has gone to the log.
    mid_line: bool,
    pub answer: Option<Answer>,
    pub progress: Option<Json>,
    /// For the task's stderr.
    pub note: Option<String>,
    noted: bool,
}

impl AnswerParser {
    pub fn new() -> Self {
        // Ids that other output is unlikely to hold, and that start within a 32-bit integer.
        Self::after(fastrand::u64(100_000_000..1_000_000_000))
    }

    fn after(id: u64) -> Self {
        let (held, answer, progress, note) = Default::default();
        Self { first_id: id + 1, id, held, mid_line: false, answer, progress, note, noted: false }
    }

    pub fn next_call(&mut self) -> u64 {
        (self.answer, self.progress, self.noted) = (None, None, false);
        self.id += 1;
        self.id
    }

    pub fn is_first_call(&self) -> bool {
        self.id == self.first_id
    }

    pub fn feed(&mut self, bytes: &[u8], log: &mut impl FnMut(&[u8])) {
        // Plain output is logged in as few writes as it can be.
        let mut rest = bytes;
        while !rest.is_empty() {
            if self.held.is_empty() {
                let plain;
                (plain, rest) = rest.split_at(rest.iter().position(|byte| *byte == b'{').unwrap_or(rest.len()));
                if let Some(last) = plain.last() {
                    self.mid_line = *last != b'\n';
                    log(plain);
                }
            }
            let line_end = rest.iter().position(|byte| *byte == b'\n');
            let line;
            (line, rest) = rest.split_at(line_end.map_or(rest.len(), |at| at + 1));
            self.held.extend(line);
            if line_end.is_some() {
                self.end_line(log);
            } else if self.held.len() > LINE_BYTES {
                self.give_up_line(log);
            }
        }
    }

    /// Takes what is held as a whole line.
    pub fn end_line(&mut self, log: &mut impl FnMut(&[u8])) {
        let line = std::mem::take(&mut self.held);
        if self.answer.is_some() || !self.parse_line(&line) {
            log(&line);
        }
        self.mid_line = false;
    }

    fn give_up_line(&mut self, log: &mut impl FnMut(&[u8])) {
        let line = std::mem::take(&mut self.held);
        let start = String::from_utf8_lossy(&line[..64]);
        if start.contains(&self.id.to_string()) || (!self.mid_line && start.starts_with(r#"{"result""#)) {
            self.answer.get_or_insert(Answer::Broken(too_large(&format!("over {}", units::size(LINE_BYTES as u64)))));
        } else if self.answer.is_none() {
            log(&line);
        }
        self.mid_line = true;
    }

    /// False for a line that belongs in the log.
    fn parse_line(&mut self, line: &[u8]) -> bool {
        let fields: BTreeMap<String, &RawValue> = match serde_json::from_slice(line) {
            Ok(fields) => fields,
            Err(error) => {
                let text = String::from_utf8_lossy(line);
                let is_the_request = text[..text.floor_char_boundary(32)].contains("input");
                if !self.mid_line && !is_the_request && text.contains(&self.id.to_string()) {
                    self.refuse(&format!("is not JSON ({error})"), line);
                }
                return false;
            }
        };
        let id = fields.get("id").and_then(|id| id.get().trim_matches('"').parse::<u64>().ok());
        let error = fields.get("error").filter(|error| error.get() != "null");
        if id != Some(self.id) {
            let is_late = id.is_some_and(|id| (self.first_id..self.id).contains(&id));
            let is_answer = fields.contains_key("result") || (error.is_some() && fields.contains_key("id"));
            if is_answer && !is_late && !self.mid_line && fields.keys().all(|key| FIELDS.contains(&&**key)) {
                self.refuse(&format!("doesn't have the call's id, {}", self.id), line);
            }
            return false;
        }
        if let Some(error) = error {
            let message = serde_json::from_str(error.get()).unwrap_or_else(|_| error.get().to_owned());
            let message = text::shorten(&message, ERROR_BYTES);
            self.answer = Some(match fields.contains_key("panicked") {
                true => Answer::Broken(Reason::new(Code::FunctionCrashed, format!("the function panicked: {message}"))),
                false => Answer::Error(Reason::new(Code::FunctionError, message)),
            });
        } else if let Some(result) = fields.get("result") {
            let result = Json::checked(result)
                .map_err(|cause| Reason::new(Code::FunctionProtocol, format!("the result {cause}")));
            self.answer = Some(
                result.and_then(|json| check_size(&json).map(|()| json)).map_or_else(Answer::Error, Answer::Result),
            );
        } else if let Some(progress) = fields.get("progress") {
            self.set_progress(progress);
        } else {
            if !self.mid_line && !fields.contains_key("input") {
                self.refuse("has no result, error or progress", line);
            }
            return false;
        }
        true
    }

    fn set_progress(&mut self, progress: &RawValue) {
        match Json::checked(progress) {
            Ok(json) if json.text().len() <= PROGRESS_BYTES => self.progress = Some(json),
            _ if std::mem::replace(&mut self.noted, true) => {}
            _ => self.note = Some("progress that is larger than 4 KiB, or too deeply nested, is not shown".into()),
        }
    }

    fn refuse(&mut self, fault: &str, line: &[u8]) {
        let line = text::excerpt(String::from_utf8_lossy(line).trim_end());
        let message = format!("the function's answer {fault}: {line}");
        self.answer = Some(Answer::Broken(Reason::new(Code::FunctionProtocol, message)));
    }
}

pub fn check_size(result: &Json) -> Result<(), Reason> {
    let bytes = result.text().len();
    if bytes > limits::RESULT_BYTES { Err(too_large(&format!("{bytes} bytes"))) } else { Ok(()) }
}

pub fn too_large(size: &str) -> Reason {
    let limit = units::size(limits::RESULT_BYTES as u64);
    let message = format!("the result is {size}, and the limit is {limit}; write it to a file and return the path");
    Reason::new(Code::ResultTooLarge, message)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The result or the reason's code, and the log, of call 1002. Cutting the output changes neither.
    fn parsed(output: &str) -> (String, String) {
        let by_pieces = |size: usize| {
            let (mut parser, mut log) = (AnswerParser::after(1000), Vec::new());
            parser.next_call();
            parser.next_call();
            output.as_bytes().chunks(size).for_each(|piece| parser.feed(piece, &mut |bytes| log.extend(bytes)));
            let answer = match parser.answer {
                Some(Answer::Result(json)) => json.text().into(),
                Some(Answer::Error(reason) | Answer::Broken(reason)) => reason.code,
                None => "waiting".into(),
            };
            (answer, String::from_utf8(log).unwrap())
        };
        let whole = by_pieces(64 << 10);
        assert!(output.len() > 1000 || whole == by_pieces(1), "{output}");
        whole
    }

    #[test]
    fn answers_are_understood_as_programs_write_them() {
        for line in [
            "{\"id\": 1002, \"result\": [1, 2]}\n",
            "{\"result\":[1,2],\"id\":\"1002\"}\r\n",
            "{\"id\": 1002, \"result\": [1, 2], \"error\": null, \"took\": 3}\n",
            "{\"id\": 1002, \"progress\": 1}\n{\"id\": 1002, \"result\": [1, 2]}\n",
        ] {
            assert_eq!(parsed(line), ("[1,2]".into(), String::new()));
        }
        assert_eq!(parsed("loading...{\"id\": 1002, \"result\": null}\n"), ("null".into(), "loading...".into()));
        assert_eq!(parsed("{\"id\": 1002, \"error\": \"no\"}\n").0, "function_error");
    }

    #[test]
    fn other_output_is_logged_unchanged() {
        for output in [
            "plain\n\nno break",
            "{'id': 1002, 'input': 3}\n",
            "{\"id\":1002,\"input\":3}\n",
            "got {\"id\": 1002} and more\n",
            "{\"level\": \"warn\", \"error\": \"retrying\"}\n",
            "{\"id\": 7, \"result\": \"ok\", \"table\": \"users\"}\n",
            "{\"id\": 1001, \"result\": \"a second answer to the call before\"}\n",
            "int main() {\n}\n",
        ] {
            assert_eq!(parsed(output), ("waiting".into(), output.into()));
        }
    }

    #[test]
    fn a_botched_answer_fails_the_call_instead_of_hanging_it() {
        let deep = format!("{{\"id\": 1002, \"result\": {}{}}}\n", "[".repeat(70), "]".repeat(70));
        for line in [
            "{\"id\": 1002, \"result\": NaN}\n",
            "{'id': 1002, 'result': 3}\n",
            "{\"id\": 1002, \"output\": 3}\n",
            "{\"id\": 1, \"result\": 3}\n",
            "{\"result\": 3}\n",
            &deep,
        ] {
            assert_eq!(parsed(line).0, "function_protocol", "{line}");
        }
    }

    #[test]
    fn a_result_may_be_exactly_as_large_as_the_limit() {
        let answer = |bytes: usize| parsed(&format!("{{\"id\": 1002, \"result\": \"{}\"}}\n", "x".repeat(bytes - 2))).0;
        assert_eq!(answer(limits::RESULT_BYTES).len(), limits::RESULT_BYTES);
        assert_eq!(answer(limits::RESULT_BYTES + 1), "result_too_large");
        assert_eq!(answer(2 * LINE_BYTES), "result_too_large");
    }
}
