//! What a job asks for. [`table`] declares each field once, and the parser, the schema and the CLI's
//! flags follow it.

mod field;
mod kinds;
mod parse;
mod redact;
mod schema;
mod stored;
mod table;
mod types;

pub use self::field::{Field, Flag, Level, Syntax};
pub(crate) use self::kinds::read_command as command;
pub use self::parse::parse;
pub use self::redact::redacted;
pub use self::schema::SCHEMA;
pub use self::table::{FIELDS, PROGRAMS, fields_of};
pub use self::types::*;
