//! The HTTP routes, as a [`Router`] that any axum program can mount.

mod admin;
mod body;
mod extract;
mod generate;
mod guard;
mod keys;
mod models;
mod page;
mod refusal;
mod usage;

use std::sync::Arc;

use axum::extract::State;
use axum::http::{Method, Uri, header};
use axum::response::IntoResponse;
use axum::routing::{get, post};
use axum::{Json, Router, middleware};
use refusal::{Refusal, Reply};
use serde_json::{Value, json};
use tallow_api::{ChatRequest, Format, MessagesRequest, ResponsesRequest};
use tallow_chat::{Error, ErrorKind};
use tallow_service::{Bucket, Service};

#[derive(Clone)]
struct App {
    service: Arc<Service>,
    intake: Arc<body::Intake>,
}

/// A request needs a key, unless a layer around this has put an [`tallow_service::Account`] in its extensions.
/// Nest it at a path that ends in `/`, or the page won't find its files.
pub fn router(service: Arc<Service>) -> Router {
    let app = App { service, intake: Arc::default() };
    let admit = |bucket| middleware::from_fn_with_state((app.clone(), bucket), guard::admit);
    let own_data = usage::routes().merge(keys::routes());
    let owners = admin::routes()
        .nest("/admin/accounts/{name}", own_data.clone())
        .route("/metrics", get(metrics))
        .route_layer(middleware::from_fn(guard::owner_only));
    let general = Router::new()
        .route(ChatRequest::PATH, post(generate::generate::<ChatRequest>))
        .route(ResponsesRequest::PATH, post(generate::generate::<ResponsesRequest>))
        .route(MessagesRequest::PATH, post(generate::generate::<MessagesRequest>))
        .route("/v1/models", get(models::list))
        .route("/v1/models/{*id}", get(models::one))
        .merge(owners);
    let books = Router::new().route("/v1/account", get(usage::caller)).nest("/v1", own_data);
    let counting = Router::new()
        .route(ChatRequest::COUNT_PATH, post(generate::count::<ChatRequest>))
        .route(ResponsesRequest::COUNT_PATH, post(generate::count::<ResponsesRequest>))
        .route(MessagesRequest::COUNT_PATH, post(generate::count::<MessagesRequest>));
    let keyed = [(general, Bucket::General), (counting, Bucket::Counting), (books, Bucket::Books)];
    let keyed = keyed.map(|(routes, bucket)| routes.route_layer(admit(bucket)));
    finish(keyed.into_iter().fold(page::routes().route("/health", get(health)), Router::merge), app)
}

/// `/metrics` alone and without a key, for an address that only a scraper can reach.
pub fn metrics_router(service: Arc<Service>) -> Router {
    finish(Router::new().route("/metrics", get(metrics)), App { service, intake: Arc::default() })
}

fn finish(routes: Router<App>, app: App) -> Router {
    routes
        .fallback(not_found)
        .method_not_allowed_fallback(not_found)
        .layer(middleware::from_fn(refusal::write))
        .layer(middleware::from_fn(guard::identify))
        .with_state(app)
}

async fn health(State(app): State<App>) -> Reply<Value> {
    app.service.check_ready()?;
    Ok(Json(json!({"status": "ok"})))
}

async fn metrics(State(app): State<App>) -> Result<impl IntoResponse, Refusal> {
    Ok(([(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], app.service.metrics()?))
}

async fn not_found(method: Method, uri: Uri, unread: axum::body::Body) -> Refusal {
    body::discard(unread);
    Error::new(ErrorKind::NotFound, format!("there is no {method} {}", uri.path())).into()
}
