//! The keys under which things are stored.

pub mod index;

pub const NUMBER_WIDTH: usize = 14;

/// The field of a user's job key. Names hold no control characters, so it can't be ambiguous.
pub fn key_field(user: &str, key: &str) -> String {
    format!("{user}\n{key}")
}

/// A number as a key that sorts like it.
pub fn numbered(number: u64) -> String {
    format!("{number:0NUMBER_WIDTH$x}")
}

/// Reads the [`numbered`] key at the start of `bytes`, and gives the rest.
pub fn split_number(bytes: &[u8]) -> Option<(u64, &[u8])> {
    let (digits, rest) = bytes.split_at_checked(NUMBER_WIDTH)?;
    Some((u64::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()?, rest))
}

/// The first key after everything that starts with `prefix`. No key or record continues with `~`.
pub fn past(prefix: &str) -> String {
    format!("{prefix}~")
}

/// Names of the ledger's slots. A slot is anything with a capacity.
pub mod slot {
    pub fn cpus(worker: &str) -> String {
        format!("cpus:{worker}")
    }

    pub fn memory(worker: &str) -> String {
        format!("memory:{worker}")
    }

    /// A card goes by its UUID alone, so that it can't be booked twice even under two workers.
    pub fn card(uuid: &str) -> String {
        format!("card:{uuid}")
    }

    pub fn local(worker: &str, resource: &str) -> String {
        format!("local:{worker}\n{resource}")
    }

    pub fn port(port: u16) -> String {
        format!("port:{port}")
    }

    pub fn shared(resource: &str) -> String {
        format!("shared:{resource}")
    }

    /// Whether the slot is a part of one worker.
    pub fn is_of_a_worker(slot: &str) -> bool {
        ["cpus:", "memory:", "card:", "local:"].iter().any(|kind| slot.starts_with(kind))
    }
}
