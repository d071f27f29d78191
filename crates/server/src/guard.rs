//! What happens to every request before its handler: it gets an id, its key is checked, and it counts against a rate.

use axum::Extension;
use axum::extract::{Request, State};
use axum::http::{HeaderMap, HeaderValue, header};
use axum::middleware::Next;
use axum::response::Response;
use tallow_chat::{Error, ErrorKind};
use tallow_service::{Account, Bucket, Role, Service};
use tracing::Instrument;

use crate::{App, Refusal};

#[derive(Clone)]
pub struct RequestId(pub String);

pub async fn identify(mut request: Request, next: Next) -> Response {
    let id = tallow_chat::new_id("req_");
    request.extensions_mut().insert(RequestId(id.clone()));
    let mut response = next.run(request).instrument(tracing::info_span!("request", id)).await;
    if let Ok(id) = HeaderValue::try_from(id) {
        response.headers_mut().insert("x-request-id", id.clone());
        response.headers_mut().insert("request-id", id);
    }
    response
}

/// A program that mounts the router may have put an [`Account`] on the request already.
pub async fn admit(
    State((app, bucket)): State<(App, Bucket)>,
    mut request: Request,
    next: Next,
) -> Result<Response, Refusal> {
    let account = match request.extensions().get::<Account>() {
        Some(account) => Ok(account.clone()),
        None => authenticate(&app.service, request.headers()).await,
    };
    let admitted = match account {
        Ok(account) => {
            account.pace(bucket, &app.service.ledger).await.map(|()| drop(request.extensions_mut().insert(account)))
        }
        Err(refusal) => Err(refusal),
    };
    proceed(admitted, request, next).await
}

pub async fn owner_only(
    Extension(account): Extension<Account>,
    request: Request,
    next: Next,
) -> Result<Response, Refusal> {
    proceed(account.require(Role::Owner), request, next).await
}

async fn proceed(verdict: Result<(), Error>, request: Request, next: Next) -> Result<Response, Refusal> {
    let Err(error) = verdict else { return Ok(next.run(request).await) };
    crate::body::discard(request.into_body());
    Err(error.into())
}

async fn authenticate(service: &Service, headers: &HeaderMap) -> Result<Account, Error> {
    let mut problem = "no API key: send one as `Authorization: Bearer` or `x-api-key`";
    for key in keys(headers) {
        match service.authenticate(key.trim_ascii()).await? {
            Some(account) => return Ok(account),
            None => problem = "invalid API key",
        }
    }
    Err(Error::new(ErrorKind::Authentication, problem))
}

/// Some clients send both headers, and only one of them is meant for us.
fn keys(headers: &HeaderMap) -> Vec<&[u8]> {
    let bearer =
        headers.get(header::AUTHORIZATION).and_then(|value| value.as_bytes().split_at_checked("Bearer ".len()));
    let bearer = bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"Bearer ")).map(|(_, key)| key);
    bearer.into_iter().chain(headers.get("x-api-key").map(HeaderValue::as_bytes)).collect()
}
