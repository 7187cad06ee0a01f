//! The style sheet, the scripts and the icon.

use std::sync::LazyLock;

use axum::extract::Path;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use fairq_common::text;

const STYLE: &str = concat!(include_str!("../../assets/base.css"), include_str!("../../assets/figures.css"));
const SCRIPT: &str = "text/javascript; charset=utf-8";
const ASSETS: [(&str, &str, &str); 4] = [
    ("style.css", "text/css; charset=utf-8", STYLE),
    ("page.js", SCRIPT, include_str!("../../assets/page.js")),
    ("log.js", SCRIPT, include_str!("../../assets/log.js")),
    ("icon.svg", "image/svg+xml", include_str!("../../assets/icon.svg")),
];

/// Pages put it in the assets' URLs, so browsers may keep those for good.
pub fn version() -> &'static str {
    static VERSION: LazyLock<String> =
        LazyLock::new(|| text::fingerprint(ASSETS.map(|(.., text)| text).concat().as_bytes()));
    &VERSION[..12]
}

pub async fn serve(Path(name): Path<String>) -> Response {
    match ASSETS.iter().find(|(known, ..)| *known == name) {
        Some((_, kind, text)) => {
            ([("content-type", *kind), ("cache-control", "max-age=31536000, immutable")], *text).into_response()
        }
        None => StatusCode::NOT_FOUND.into_response(),
    }
}
