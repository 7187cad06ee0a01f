//! The middleware around every page: it finds out who is visiting, and adds the navigation.

use std::sync::Arc;

use askama::Template;
use axum::extract::{Query, Request, State};
use axum::http::{HeaderMap, Method, StatusCode, Uri};
use axum::middleware::Next;
use axum::response::{Html, IntoResponse, Response};
use fairq_common::{Refusal, text};

use super::{Params, assets, login};
use crate::cache::Totals;
use crate::guard::Reach;
use crate::login::Visitor;
use crate::{App, errors};

const SECTIONS: [(&str, &str); 7] = [
    ("Overview", "/"),
    ("Jobs", "/jobs"),
    ("Schedules", "/schedules"),
    ("Workers", "/workers"),
    ("Timeline", "/timeline"),
    ("Users", "/users"),
    ("Queues", "/queues"),
];

/// What a handler starts from.
#[derive(Clone)]
pub(super) struct Visit {
    pub app: Arc<App>,
    pub visitor: Visitor,
    pub totals: Arc<Totals>,
    pub params: Params,
    /// The page's path and query.
    pub here: String,
    uri: Uri,
}

#[derive(Clone)]
pub(super) struct Page {
    title: String,
    html: String,
    pub status: StatusCode,
    /// The page's script fetches a live page again as time passes.
    pub is_live: bool,
}

#[derive(Clone)]
pub(super) struct Problem(pub Refusal);

#[derive(Template)]
#[template(path = "frame.html")]
struct Frame<'a> {
    page: &'a Page,
    cluster: Option<&'a str>,
    login: Option<&'a str>,
    here: &'a str,
    assets: &'a str,
}

#[derive(Template)]
#[template(path = "problem.html")]
struct Explanation<'a> {
    title: &'a str,
    refusal: &'a Refusal,
    back: &'a str,
}

pub async fn wrap(State(app): State<Arc<App>>, request: Request, next: Next) -> Response {
    let (headers, uri) = (request.headers().clone(), request.uri().clone());
    let is_read = request.method() == Method::GET;
    let here = if is_read { path_of(&uri) } else { came_from(&headers) };
    let reach = request.extensions().get().copied().unwrap_or(Reach::Remote);
    let (mut login, mut cluster) = (None, None);
    let handle = async {
        let visitor = app.logins.visitor(&headers, reach).await?;
        login.clone_from(&visitor.login);
        let totals = app.cache.totals(&visitor).await?;
        cluster.clone_from(&totals.summary.name);
        let params = Query::try_from_uri(&uri).map_err(|fault| Refusal::new("invalid_request", fault.body_text()))?.0;
        let (mut request, _place) = app.bounds.buffer(visitor.login.as_deref(), request).await?;
        request.extensions_mut().insert(Visit { app: app.clone(), visitor, totals, params, here: here.clone(), uri });
        let _turn = if headers.contains_key("fairq-refresh") { Some(app.refresh_limiter.turn().await) } else { None };
        Ok(next.run(request).await)
    };
    let mut response = handle.await.unwrap_or_else(|refusal| Problem(refusal).into_response());
    let page = match (response.extensions_mut().remove(), response.extensions_mut().remove()) {
        (Some(page), _) => page,
        (_, Some(Problem(refusal))) => explain(&refusal, &here, is_read),
        _ => return response,
    };
    let html = page.framed(cluster.as_deref(), login.as_deref(), &here);
    let tag = format!("\"{}\"", text::fingerprint(html.as_bytes()));
    if headers.get("fairq-refresh").is_some_and(|known| *known == tag) {
        return StatusCode::NO_CONTENT.into_response();
    }
    (page.status, [("etag", tag)], Html(html)).into_response()
}

fn explain(refusal: &Refusal, here: &str, is_read: bool) -> Page {
    let status = errors::status_of(refusal);
    let title = match status {
        StatusCode::UNAUTHORIZED => return Page { status, ..login::form(here, "", None) },
        StatusCode::SERVICE_UNAVAILABLE => "The cluster doesn't answer",
        StatusCode::NOT_FOUND => "Not found",
        StatusCode::FORBIDDEN => "Not allowed",
        _ => "That didn't work",
    };
    let page = Page::new(title, &Explanation { title, refusal, back: if is_read { "" } else { here } });
    Page { status, is_live: is_read && refusal.is_temporary(), ..page }
}

fn path_of(uri: &Uri) -> String {
    uri.path_and_query().map_or("/", |path| local(path.as_str())).into()
}

/// The page whose form was sent.
fn came_from(headers: &HeaderMap) -> String {
    let uri = headers.get("referer").and_then(|uri| Uri::try_from(uri.as_bytes()).ok());
    path_of(&uri.unwrap_or_default())
}

/// Gives `path`, or `/` if a browser would take it for another site's.
pub fn local(path: &str) -> &str {
    let is_plain = path.bytes().all(|byte| byte.is_ascii_graphic() && byte != b'\\');
    if is_plain && path.starts_with('/') && !path.starts_with("//") { path } else { "/" }
}

impl Visit {
    pub fn may_act(&self) -> bool {
        self.visitor.login.is_some()
    }

    pub fn colour(&self, user: &str) -> &'static str {
        self.totals.colours.class(user)
    }

    /// This page with one parameter changed. That starts a list anew, and forgets a chosen attempt.
    pub fn with(&self, name: &str, value: impl std::fmt::Display) -> String {
        let Query(mut pairs) = Query::<Vec<(String, String)>>::try_from_uri(&self.uri).unwrap_or_default();
        let keeps_place = name == "task" || name == "attempt";
        pairs.retain(|(other, _)| {
            other != name
                && !["attempt", "changed", "refused"].contains(&other.as_str())
                && (keeps_place || other != "cursor")
        });
        pairs.push((name.into(), value.to_string()));
        let mut query = form_urlencoded::Serializer::new(String::new());
        let query = query.extend_pairs(pairs.iter().filter(|(_, value)| !value.is_empty())).finish();
        format!("{}{}{query}", local(self.uri.path()), if query.is_empty() { "" } else { "?" })
    }
}

impl Page {
    pub fn new(title: impl Into<String>, body: &impl Template) -> Self {
        Self { title: title.into(), html: body.to_string(), status: StatusCode::OK, is_live: true }
    }

    pub fn framed(&self, cluster: Option<&str>, login: Option<&str>, here: &str) -> String {
        Frame { page: self, cluster, login, here, assets: assets::version() }.to_string()
    }
}

impl Frame<'_> {
    /// Each section's name and path, and whether this page is in it.
    fn sections(&self) -> [(&'static str, &'static str, bool); SECTIONS.len()] {
        let first = self.here.split(['/', '?']).nth(1).map(|first| if first == "rejected" { "jobs" } else { first });
        SECTIONS.map(|(name, path)| (name, path, first == path.strip_prefix('/')))
    }
}

impl IntoResponse for Page {
    fn into_response(self) -> Response {
        axum::Extension(self).into_response()
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        axum::Extension(self).into_response()
    }
}

impl From<Refusal> for Problem {
    fn from(refusal: Refusal) -> Self {
        Self(refusal)
    }
}

#[test]
fn a_redirect_stays_on_this_site() {
    assert_eq!(local("/jobs?user=a%20b"), "/jobs?user=a%20b");
    for path in ["//other.example", "/\\other.example", "/\t/other.example", "https://other.example", "/é", ""] {
        assert_eq!(local(path), "/", "{path}");
    }
}
