use axum::Json;
use axum::extract::Request;
use axum::http::{HeaderValue, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use tallow_api::ErrorBody;
use tallow_chat::{Error, ErrorKind};

/// An error, as an HTTP response. Its body depends on the path, so [`write`] adds that.
pub struct Refusal(Error);

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self(error)
    }
}

impl From<tallow_ledger::Error> for Refusal {
    fn from(error: tallow_ledger::Error) -> Self {
        Self(tallow_service::from_ledger(error))
    }
}

pub type Reply<T> = Result<Json<T>, Refusal>;

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        axum::Extension(self.0).into_response()
    }
}

pub async fn write(request: Request, next: Next) -> Response {
    let uri = request.uri().clone();
    let mut response = next.run(request).await;
    let Some(error) = response.extensions_mut().remove::<Error>() else { return response };
    let status = StatusCode::from_u16(tallow_api::status(&error)).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
    // Other messages may quote the request.
    let cause = matches!(error.kind, ErrorKind::Internal | ErrorKind::Overloaded).then_some(error.message.as_str());
    if error.kind == ErrorKind::Internal {
        tracing::error!(cause, "failed");
    } else if uri.path() != "/health" {
        tracing::info!(status = status.as_u16(), kind = ?error.kind, cause, "refused");
    }
    let mut response = (status, Json(ErrorBody::new(&error, uri.path()))).into_response();
    match error.kind {
        ErrorKind::Overloaded => response.headers_mut().insert(header::RETRY_AFTER, 2.into()),
        ErrorKind::RateLimited { seconds } => response.headers_mut().insert(header::RETRY_AFTER, seconds.into()),
        ErrorKind::Quota => response.headers_mut().insert("x-should-retry", HeaderValue::from_static("false")),
        _ => None,
    };
    response
}
