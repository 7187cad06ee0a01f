//! The routes whose bodies are files' bytes, and not JSON.

use std::sync::Arc;

use axum::Router;
use axum::extract::{Query, Request, State};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use fairq_common::api::argument::{Argument, Name, Number};
use fairq_common::files::{self, Op};
use fairq_common::{Refusal, api, limits};
use serde_json::{Value, json};

use super::{Arguments, invalid, json_body, refuse, take_argument};
use crate::App;
use crate::guard::Reach;
use crate::login::Visitor;
use crate::stored_file::{StoredTree, decode_path};

pub fn routes() -> Router<Arc<App>> {
    let answer = |result: Result<Response, Refusal>| result.unwrap_or_else(|refusal| refuse(&refusal));
    Router::new()
        .route(
            "/blobs",
            post(async move |State(app): State<Arc<App>>, request: Request| answer(put_blob(&app, request).await)),
        )
        .route(
            "/blobs/{digest}",
            get(async move |State(app): State<Arc<App>>, request: Request| answer(get_blob(&app, request).await)),
        )
        .route(
            "/jobs/{job}/files/{task}/{*path}",
            get(async move |State(app): State<Arc<App>>, request: Request| answer(get_file(&app, request).await)),
        )
}

/// The same routes, for the OpenAPI document.
pub fn paths() -> [(&'static str, Value); 3] {
    let bytes = json!({"application/octet-stream": {"schema": {"type": "string", "format": "binary", "maxLength": limits::BLOB_BYTES}}});
    let refused = json!({"description": "Refused", "content": {"application/json": {"schema": {"$ref": "#/components/schemas/Refused"}}}});
    let in_path = |name: &str, schema: Value| json!({"name": name, "in": "path", "required": true, "schema": schema});
    let number = |name| in_path(name, json!({"type": "integer", "minimum": 0, "maximum": limits::INDEX}));
    let user = json!({"name": "user", "in": "query", "schema": {"$ref": "#/components/schemas/Name"}});
    let digest = json!({"type": "string", "pattern": "^[0-9a-fA-F]{64}$"});
    let route = |id: &str, summary: &str, parameters: Value, content: Value| {
        let responses = json!({"200": {"description": "Done", "content": content}, "4XX": refused, "5XX": refused});
        json!({"operationId": id, "summary": summary, "security": [{"rabbitmq": []}], "parameters": parameters, "responses": responses})
    };
    let stored = json!({"type": "object", "properties": {"ok": {"const": true}, "digest": digest}, "required": ["ok", "digest"]});
    let mut put = route("put_blob", "Store a blob", json!([user]), json!({"application/json": {"schema": stored}}));
    put["requestBody"] = json!({"required": true, "content": bytes});
    let get_blob = route("get_blob", "Read a blob", json!([in_path("digest", digest), user]), bytes);
    let file = json!([number("job"), number("task"), in_path("path", json!({"type": "string", "minLength": 1}))]);
    let get_file = route("get_file", "Read a file that a task has collected", file, json!({"*/*": {}}));
    [
        ("/blobs", json!({"post": put})),
        ("/blobs/{digest}", json!({"get": get_blob})),
        ("/jobs/{job}/files/{task}/{path}", json!({"get": get_file})),
    ]
}

/// Who asks, whose blobs they name, and the path's steps.
async fn read(
    app: &App,
    parts: &axum::http::request::Parts,
) -> Result<(Visitor, Option<String>, Vec<String>), Refusal> {
    let visitor = app.logins.visitor(&parts.headers, parts.extensions.get().copied().unwrap_or(Reach::Remote)).await?;
    visitor.account()?;
    let mut arguments = Query::<Arguments>::try_from_uri(&parts.uri).map_err(|fault| invalid(fault.body_text()))?.0;
    let user = <Option<Name>>::parse("user", &take_argument(&mut arguments, "user"))?;
    if !arguments.is_empty() {
        return Err(invalid("this route takes no argument but user"));
    }
    Ok((visitor, user, parts.uri.path().splitn(6, '/').skip(1).map(Into::into).collect()))
}

async fn put_blob(app: &App, request: Request) -> Result<Response, Refusal> {
    let (parts, body) = request.into_parts();
    let (visitor, user, _) = read(app, &parts).await?;
    let (bytes, _place) = app.bounds.read_body(visitor.login.as_deref(), Request::from_parts(parts, body)).await?;
    let reply = visitor.account()?.files().ask(&files::Request::new(Op::Put { digest: None }, user), &bytes).await?;
    Ok(json_body(api::success(&reply)))
}

async fn get_blob(app: &App, request: Request) -> Result<Response, Refusal> {
    let (visitor, user, steps) = read(app, &request.into_parts().0).await?;
    let digest = steps[1].parse().map_err(|cause| invalid(format!("digest {cause}")).at("digest"))?;
    let _place = app.bounds.downloads.take(visitor.login.as_deref())?;
    Ok(visitor.account()?.files().get(user.as_deref(), digest).await?.into_response())
}

async fn get_file(app: &App, request: Request) -> Result<Response, Refusal> {
    let (visitor, _, steps) = read(app, &request.into_parts().0).await?;
    let (job, task) = (Number::parse("job", &steps[1])?, Number::parse("task", &steps[3])?);
    let place = app.bounds.downloads.take(visitor.login.as_deref())?;
    let missing = || Refusal::new("not_found", format!("task {task} of job {job} has no files in the store"));
    StoredTree::of(&visitor, job, task).await?.ok_or_else(missing)?.download(&decode_path(&steps[4]), place).await
}
