//! Takes private text out of the answers for a visitor without a login.
//!
//! The leader can't do this: without `require_identity` it trusts every message, since its sender has
//! a broker account. A visitor without a login has none, and may be anyone on this host.

use std::collections::BTreeMap;

use fairq_common::reason::Privacy;
use fairq_common::view::Rejected;
use fairq_common::{Json, Reason};
use serde_json::value::RawValue;

const HIDDEN: &str = "log in to see the details";
/// Users choose the keys below these fields, so nothing there is a reason, whatever it looks like.
const USERS_OWN: [&str; 6] = ["input", "result", "progress", "labels", "config", "defaults"];

/// The answer without its private text, or `None` if it has none. Reasons and refused
/// messages are found by their shape, so those in the fields of a newer scheduler are covered too.
pub fn hide_private_text(answer: &RawValue) -> Option<Json> {
    let text = answer.get();
    if !text.contains(r#""code""#) {
        return None;
    }
    if text.starts_with('[') {
        let items: Vec<&RawValue> = serde_json::from_str(text).ok()?;
        let hidden: Vec<_> = items.iter().map(|item| hide_private_text(item)).collect();
        return merge(items, hidden).map(|items| Json::of(&items));
    }
    if let Ok(reason) = serde_json::from_str::<Reason>(text) {
        return (reason.privacy() == Privacy::Private).then(|| Json::of(&reason.reworded(HIDDEN)));
    }
    if let Ok(rejected) = serde_json::from_str(text) {
        return Some(Json::of(&hide_rejection(rejected)));
    }
    let fields: BTreeMap<String, &RawValue> = serde_json::from_str(text).ok()?;
    let is_ours = |name: &str| !USERS_OWN.contains(&name);
    let hidden = fields.iter().map(|(name, value)| is_ours(name).then(|| hide_private_text(value)).flatten());
    let values = merge(fields.values().copied().collect(), hidden.collect())?;
    Some(Json::of(&fields.keys().zip(values).collect::<BTreeMap<_, _>>()))
}

/// Puts the values that were changed in the place of their originals, if there are any.
fn merge(originals: Vec<&RawValue>, changed: Vec<Option<Json>>) -> Option<Vec<Json>> {
    let has_changes = changed.iter().any(Option::is_some);
    let merged = originals.into_iter().zip(changed).map(|(old, new)| new.unwrap_or_else(|| Json::of(&old)));
    has_changes.then(|| merged.collect())
}

/// A refused message may hold anything, and its refusal may quote it. Only the code and the field stay.
fn hide_rejection(mut rejected: Rejected) -> Rejected {
    let field = rejected.error.field.as_deref().unwrap_or("the message");
    rejected.error.message = format!("{field} was refused; {HIDDEN}");
    rejected.body = "…".into();
    rejected
}

#[test]
fn private_and_unknown_reasons_are_hidden_wherever_they_are_and_all_else_is_kept() {
    let hide = |text: &str| hide_private_text(serde_json::from_str(text).unwrap()).map(|json| json.text().to_owned());
    let reason = |code: &str, message: &str| format!(r#"{{"code":"{code}","message":"{message}"}}"#);
    let own = format!(r#""input":12345678901234567890123,"result":{}"#, reason("spawn_failed", "mine"));
    let answer = |code, message| format!(r#"{{"a_new_field":[1,{}],{own}}}"#, reason(code, message));
    assert_eq!(hide(&answer("exit_code", "it exited with code 3")), None);
    for code in ["spawn_failed", "of_a_later_release"] {
        assert_eq!(hide(&answer(code, "PATH=/secret")), Some(answer(code, HIDDEN)));
    }
}
