//! Logging in and out.

use std::sync::Arc;

use askama::Template;
use axum::extract::{FromRequest, Query, Request, State};
use axum::http::HeaderMap;
use axum::response::{Html, IntoResponse, Redirect, Response};
use axum::{Extension, Form};
use fairq_common::Refusal;
use serde::Deserialize;

use super::Page;
use super::frame::local;
use crate::guard::Reach;
use crate::login::Credentials;
use crate::{App, api, errors};

#[derive(Template)]
#[template(path = "login.html")]
struct Login<'a> {
    next: &'a str,
    login: &'a str,
    fault: Option<&'a Refusal>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Fields {
    login: String,
    password: String,
    token: String,
    next: String,
}

pub(super) fn form(next: &str, login: &str, fault: Option<&Refusal>) -> Page {
    let mut page = Page::new("Log in", &Login { next, login, fault });
    page.is_live = false;
    page
}

pub async fn show(
    State(app): State<Arc<App>>,
    Extension(reach): Extension<Reach>,
    Query(fields): Query<Fields>,
) -> Response {
    if fields.token.is_empty() {
        return Html(form(local(&fields.next), "", None).framed(None, None, "/login")).into_response();
    }
    let cookie = async { app.logins.log_in(app.logins.follow_link(&fields.token, reach)?, reach, false).await };
    respond(cookie.await, &fields)
}

pub async fn log_in(State(app): State<Arc<App>>, Extension(reach): Extension<Reach>, request: Request) -> Response {
    let is_secure = request.headers().get("origin").is_some_and(|origin| origin.as_bytes().starts_with(b"https:"));
    let (request, _place) = match app.bounds.buffer(None, request).await {
        Ok(buffered) => buffered,
        Err(refusal) => return api::refuse(&refusal),
    };
    let fields: Fields = match Form::from_request(request, &()).await {
        Ok(Form(fields)) => fields,
        Err(fault) => return fault.into_response(),
    };
    let credentials = Credentials { login: fields.login.trim().into(), password: fields.password.clone() };
    respond(app.logins.log_in(credentials, reach, is_secure).await, &fields)
}

pub async fn log_out(State(app): State<Arc<App>>, headers: HeaderMap) -> impl IntoResponse {
    ([("set-cookie", app.logins.log_out(&headers))], Redirect::to("/"))
}

fn respond(cookie: Result<String, Refusal>, fields: &Fields) -> Response {
    let next = local(&fields.next);
    match cookie {
        Ok(cookie) => ([("set-cookie", cookie)], Redirect::to(next)).into_response(),
        Err(refusal) => {
            let html = form(next, &fields.login, Some(&refusal)).framed(None, None, "/login");
            (errors::status_of(&refusal), Html(html)).into_response()
        }
    }
}
