//! Links that log in with the scheduler's own account. One is a time at which it expires, signed
//! with that account's password, so only who has the password can make it, and it reveals none.

use std::time::Duration;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use fairq_common::Endpoint;
use ring::hmac::{self, HMAC_SHA256, Key};

use crate::text::now;

pub fn login_link(dashboard: &str, endpoint: &Endpoint, life: Duration) -> String {
    let expires = (now() / 1000 + life.as_secs()).to_string();
    let signature = hmac::sign(&key(endpoint), expires.as_bytes());
    format!("{dashboard}/login?token={expires}.{}", BASE64_URL_SAFE_NO_PAD.encode(signature))
}

pub fn is_valid(endpoint: &Endpoint, token: &str) -> bool {
    let Some((expires, signature)) = token.split_once('.') else { return false };
    let signature = BASE64_URL_SAFE_NO_PAD.decode(signature).unwrap_or_default();
    hmac::verify(&key(endpoint), expires.as_bytes(), &signature).is_ok()
        && expires.parse().is_ok_and(|expires: u64| now() / 1000 < expires)
        && !endpoint.password().is_empty()
}

fn key(endpoint: &Endpoint) -> Key {
    Key::new(HMAC_SHA256, format!("fairq login\0{}\0{}", endpoint.login(), endpoint.password()).as_bytes())
}

#[test]
fn a_link_holds_for_its_account_until_it_expires() {
    let endpoint = |password: &str| Endpoint::new(&format!("amqp://u:{password}@localhost"), "x").unwrap();
    let token = |seconds| login_link("", &endpoint("a"), Duration::from_secs(seconds)).replace("/login?token=", "");
    assert!(is_valid(&endpoint("a"), &token(600)));
    assert!(!is_valid(&endpoint("b"), &token(600)));
    assert!(!is_valid(&endpoint("a"), &token(0)));
    assert!(!is_valid(&endpoint("a"), &format!("9{}", token(600))));
}
