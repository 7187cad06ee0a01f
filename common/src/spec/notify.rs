//! `notify`: whom to tell of a job, and when.

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::fields::{self, Fields};
use crate::{Refusal, text};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Notify {
    pub channel: String,
    pub on: Vec<Occasion>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Occasion {
    Start,
    Success,
    Failure,
    End,
}

impl Occasion {
    pub(super) const NAMED: [(&str, Self); 4] =
        [("start", Self::Start), ("success", Self::Success), ("failure", Self::Failure), ("end", Self::End)];

    fn read(word: &str) -> Result<Self, String> {
        fields::choice(word, &Self::NAMED)
    }
}

impl Notify {
    /// It takes an object, or text such as `team` or `team:start,end`.
    pub(super) fn read(raw: &RawValue) -> Result<Self, String> {
        if raw.get().contains("://") {
            return Err("names a URL; a job can name only a channel that the administrator has defined".into());
        }
        let (channel, mut on) = match fields::string(raw) {
            Ok(text) => {
                let (channel, on) = text.split_once(':').unwrap_or((&text, "failure"));
                text::check_name(channel).map_err(|cause| format!("has a channel that {cause}"))?;
                let on: Result<_, _> = on.split(',').map(Occasion::read).collect();
                (channel.into(), on.map_err(|cause| format!("has an occasion that {cause}"))?)
            }
            Err(_) => Self::read_object(raw).map_err(|refusal| format!("is wrong: {refusal}"))?,
        };
        on.extend(on.is_empty().then_some(Occasion::Failure));
        on.sort_unstable();
        on.dedup();
        Ok(Self { channel, on })
    }

    fn read_object(raw: &RawValue) -> Result<(String, Vec<Occasion>), Refusal> {
        let fields = Fields::new(raw, "", String::new())?;
        fields.only(&[&["channel", "on"]])?;
        let on = fields.list("on", |word| Occasion::read(&fields::string(word)?))?;
        Ok((fields.required("channel", fields.name("channel")?)?, on))
    }
}
