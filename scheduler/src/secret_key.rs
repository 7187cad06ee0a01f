//! The key that seals users' secrets. Only schedulers have it, so Redis and its backups reveal none.

use std::path::Path;

use anyhow::{Context, anyhow, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use fairq_common::files::Digest;
use fairq_common::protocol::{Order, Orders, Secret};
use fairq_common::text;
use fairq_core::store::key_field;
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use ring::rand::{SystemRandom, generate};

const SHORTEST_KEY: usize = 32;

pub struct SecretKey {
    key: LessSafeKey,
    /// Two schedulers compare their keys by this.
    pub fingerprint: Digest,
}

impl SecretKey {
    pub fn read(path: &Path) -> anyhow::Result<Self> {
        let read = || {
            let bytes = std::fs::read(path)?;
            let text = text::decode(&bytes).map_err(|cause| anyhow!("it is not text: {cause}"))?;
            ensure!(
                text.trim().len() >= SHORTEST_KEY,
                "it has fewer than {SHORTEST_KEY} characters; make it with `openssl rand -hex 32`"
            );
            Ok(Self::of(text.trim()))
        };
        read().with_context(|| format!("can't use the secret key {}", path.display()))
    }

    fn of(text: &str) -> Self {
        let derived = |purpose: &str| Digest::of(format!("fairq {purpose}\n{text}").as_bytes());
        let key =
            UnboundKey::new(&CHACHA20_POLY1305, derived("secrets").as_bytes()).expect("a digest has a key's length");
        Self { key: LessSafeKey::new(key), fingerprint: derived("fingerprint") }
    }

    /// What is sealed opens only for the same user and name.
    pub fn seal(&self, user: &str, name: &str, Secret(value): Secret) -> Option<Secret> {
        let (nonce, mut bytes) = (generate::<[u8; NONCE_LEN]>(&SystemRandom::new()).ok()?.expose(), value.into_bytes());
        let owner = Aad::from(key_field(user, name));
        self.key.seal_in_place_append_tag(Nonce::assume_unique_for_key(nonce), owner, &mut bytes).ok()?;
        Some(Secret(BASE64_STANDARD.encode([&nonce[..], &bytes].concat())))
    }

    fn open(&self, user: &str, name: &str, Secret(sealed): &Secret) -> Option<Secret> {
        let mut bytes = BASE64_STANDARD.decode(sealed).ok()?;
        let (nonce, rest) = bytes.split_first_chunk_mut()?;
        let value = self
            .key
            .open_in_place(Nonce::assume_unique_for_key(*nonce), Aad::from(key_field(user, name)), rest)
            .ok()?;
        String::from_utf8(value.into()).ok().map(Secret)
    }
}

/// Opens the secrets of the assignments. A task that needs one which can't be opened fails on its worker.
pub fn open_secrets(key: Option<&SecretKey>, orders: &mut [Orders]) {
    for order in orders.iter_mut().flat_map(|orders| &mut orders.orders) {
        let Order::Assign(assignment) = order else { continue };
        let user = &assignment.user;
        assignment.secrets.retain(|name, secret| {
            let opened = key.and_then(|key| key.open(user, name, secret)).map(|value| *secret = value);
            if opened.is_none() {
                tracing::error!(user, name, "a secret was sealed with a key that this scheduler doesn't have");
            }
            opened.is_some()
        });
    }
}

#[test]
fn a_secret_opens_only_with_its_key_for_its_user_and_name() {
    let (key, value) = (SecretKey::of("one"), Secret("hunter2".into()));
    let sealed = key.seal("ana", "TOKEN", value.clone()).unwrap();
    assert_ne!(key.seal("ana", "TOKEN", value.clone()).unwrap(), sealed);
    assert_eq!(key.open("ana", "TOKEN", &sealed), Some(value));
    let others = [key.open("bo", "TOKEN", &sealed), key.open("ana", "OTHER", &sealed)];
    assert_eq!((others, SecretKey::of("two").open("ana", "TOKEN", &sealed)), ([None, None], None));
}
