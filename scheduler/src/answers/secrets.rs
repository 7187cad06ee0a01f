//! Requests about secrets. A value is sealed here, before the loop sees it.

use fairq_common::Refusal;
use fairq_common::api::{Operation, answer, op};
use fairq_common::protocol::Secret;
use fairq_core::{Command, Sender, no_key};

use crate::handle::{Handle, internal_error};

pub async fn list(handle: &Handle, sender: Sender, user: Option<String>) -> Result<Vec<u8>, Refusal> {
    let secrets = handle.inspect(move |cluster| Ok(cluster.secrets(sender.user(cluster.config(), user.as_deref())?)));
    Ok(op::Secrets::reply(&answer::Secrets { secrets: secrets.await? }))
}

pub async fn change(
    handle: &Handle,
    sender: Sender,
    user: Option<String>,
    name: String,
    value: Option<Secret>,
) -> Result<Vec<u8>, Refusal> {
    let asker = sender.clone();
    let user = handle.inspect(move |cluster| asker.user(cluster.config(), user.as_deref()).map(String::from)).await?;
    let seal = |value| {
        handle.secret_key.as_ref().ok_or_else(no_key)?.seal(&user, &name, value).map_or_else(|| internal_error(()), Ok)
    };
    let sealed = value.map(seal).transpose()?;
    handle.change(Command::Secret { sender, user, name, sealed }).await?;
    Ok(op::SetSecret::reply(&answer::Done {}))
}
