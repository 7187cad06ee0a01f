//! How Slurm names jobs: `12`, an array's `12_3` or `12_[4-9]`, and a step's `12.0`.

use std::str::FromStr;

use fairq_common::JobId;
use fairq_common::indices::Indices;

/// An array's indices are below this.
pub const ARRAY_SIZE: u64 = 1_000_000;
/// An array's elements are a job each if they have several nodes.
pub const MOST_SPREAD_ELEMENTS: u64 = 1000;
/// Numbers from here on stand for an element of an array. No job's id is that high.
const ELEMENTS: u64 = 1_000_000_000_000_000;
/// Programs make a port of an id's last digits, so those differ between arrays too.
const SCATTER: u64 = 1009;

#[derive(Clone, Debug, PartialEq)]
pub struct Name {
    pub job: JobId,
    pub elements: Option<Indices>,
    pub step: Option<String>,
}

/// The `SLURM_JOB_ID` of an array's element.
pub fn of_element(job: JobId, index: u64) -> u64 {
    ELEMENTS + job * ARRAY_SIZE + (index + job * SCATTER) % ARRAY_SIZE
}

impl FromStr for Name {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let read = || {
            let (rest, step) = text.split_once('.').map_or((text, None), |(rest, step)| (rest, Some(step.to_owned())));
            let (number, elements) = rest.split_once('_').map_or((rest, None), |(number, it)| (number, Some(it)));
            let number = number.parse().ok().filter(|number| (1..=fairq_common::limits::INDEX).contains(number))?;
            let (job, elements) = match (u64::checked_sub(number, ELEMENTS), elements) {
                (Some(code), None) => {
                    let job = code / ARRAY_SIZE;
                    (job, Some(((code + ARRAY_SIZE - job * SCATTER % ARRAY_SIZE) % ARRAY_SIZE).to_string()))
                }
                _ => (
                    number,
                    elements
                        .filter(|it| *it != "*")
                        .and_then(|it| it.trim_matches(['[', ']']).split('%').next())
                        .map(Into::into),
                ),
            };
            Some(Self { job, elements: elements.map(|it: String| it.parse()).transpose().ok()?, step })
        };
        read().ok_or_else(|| anyhow::anyhow!("Invalid job id {}", fairq_common::text::excerpt(text)))
    }
}

/// Reads names with commas between them, which may also stand within brackets.
pub fn list<'a>(texts: impl IntoIterator<Item = &'a str>) -> anyhow::Result<Vec<Name>> {
    let mut is_within = false;
    let mut is_between = |c: char| {
        is_within = (is_within || c == '[') && c != ']';
        !is_within && (c == ',' || c == ' ')
    };
    let mut names = Vec::new();
    for text in texts {
        names.extend(text.split(&mut is_between).filter(|name| !name.is_empty()).map(str::parse));
    }
    names.into_iter().collect()
}

#[test]
fn an_elements_own_number_names_it() {
    for (job, index) in [(1, 0), (5001, 999_999), (7_999_999_999, 3)] {
        assert_eq!(list([&*of_element(job, index).to_string()]).unwrap(), list([&*format!("{job}_{index}")]).unwrap());
    }
    assert_eq!(list(["1,2_[3,5-6%2] 4.batch"]).unwrap().len(), 3);
}
