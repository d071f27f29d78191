//! The API under `/llm` in another axum program, which knows its users by a session cookie:
//! `mounted MODEL_FOLDER DATA_FOLDER`. Each user gets an account, with its own cache, rate limit and usage.

use std::collections::HashMap;
use std::error::Error;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::{StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::Response;
use axum::{Router, routing::get};
use tallow_kernels::Device;
use tallow_service::{Card, Ledger, Limits, Loaded, Service};

struct Site {
    service: Arc<Service>,
    /// The user behind each cookie.
    sessions: HashMap<String, &'static str>,
}

async fn sign_in(State(site): State<Arc<Site>>, mut request: Request, next: Next) -> Result<Response, StatusCode> {
    let cookie = request.headers().get(header::COOKIE).and_then(|cookie| cookie.to_str().ok());
    let user = cookie.and_then(|cookie| site.sessions.get(cookie)).ok_or(StatusCode::UNAUTHORIZED)?;
    let account = site.service.vouch_for(user).await.map_err(|_| StatusCode::SERVICE_UNAVAILABLE)?;
    request.extensions_mut().insert(account);
    Ok(next.run(request).await)
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let [_, model, data] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: mounted MODEL_FOLDER DATA_FOLDER".into());
    };
    let backend = Device::default().open(std::thread::available_parallelism()?.get())?;
    let model = Loaded::new(Card { id: "assistant".into(), ..Card::default() }, model.as_ref(), backend, &|_, _| {})?;
    let service = Arc::new(Service::new(Ledger::open(data.as_ref()).await?, None, Limits::default()));
    service.open(vec![model.serve(8192)?]);

    let (listener, cookie) = (tokio::net::TcpListener::bind("127.0.0.1:0").await?, tallow_chat::new_id("session="));
    println!("Listening on http://{}. Send the cookie {cookie}", listener.local_addr()?);
    let site = Arc::new(Site { service: Arc::clone(&service), sessions: [(cookie, "guest")].into() });
    let api = tallow_server::router(service).layer(middleware::from_fn_with_state(site, sign_in));
    Ok(axum::serve(listener, Router::new().route("/", get("Our own site")).nest("/llm/", api)).await?)
}
