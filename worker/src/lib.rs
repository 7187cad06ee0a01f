#[doc(hidden)]
pub mod holdings;
