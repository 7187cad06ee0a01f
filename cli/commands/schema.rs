use anyhow::Result;

use crate::output::print_bytes;

pub fn run() -> Result<()> {
    print_bytes(fairq_common::spec::SCHEMA.as_bytes())
}
