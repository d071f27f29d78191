//! The endpoints that take a conversation, in any format.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::extract::State;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use futures::{StreamExt, stream};
use tallow_api::{Format, Frames, Writer};
use tallow_chat::{Error, Request, Result};
use tallow_service::{Account, Events, Ids, ServedModel, Service, Share};

use crate::guard::RequestId;
use crate::{App, Refusal};

/// The longest that a stream stays silent.
const KEEP_ALIVE: Duration = Duration::from_secs(2);

struct Asked<'a, F: Format> {
    model: &'a ServedModel,
    request: Request,
    writer: F::Writer,
    is_streamed: bool,
    /// To be kept until the reply has ended.
    memory: Option<Share>,
}

pub async fn generate<F: Format>(
    State(app): State<App>,
    Extension(account): Extension<Account>,
    Extension(RequestId(id)): Extension<RequestId>,
    body: Body,
) -> Result<Response, Refusal> {
    let start = move |service: &Service, account: &Account, asked: Asked<F>| {
        let ids = Ids { request: id, response: asked.writer.id().into() };
        Ok((service.start(account, asked.model, asked.request, ids)?, asked.writer, asked.is_streamed, asked.memory))
    };
    let (mut events, writer, is_streamed, memory) = with_body(app, account, body, start).await?;
    if is_streamed {
        return Ok(event_stream(events, writer, memory));
    }
    let mut all = Vec::new();
    while let Some(some) = events.next().await {
        all.extend(some);
    }
    Ok(Json(writer.fold(all)?).into_response())
}

pub async fn count<F: Format>(
    State(app): State<App>,
    Extension(account): Extension<Account>,
    body: Body,
) -> Result<Response, Refusal> {
    let intake = Arc::clone(&app.intake);
    let count = move |service: &Service, account: &Account, asked: Asked<F>| {
        let count = F::count(service.tokenize(account, asked.model, asked.request)?, asked.model.card.is_profile());
        let json = serde_json::to_vec(&count).map_err(Error::internal)?;
        Ok(Bytes::from_owner(Held { _memory: intake.hold(account, json.len())?, json }))
    };
    Ok(([(header::CONTENT_TYPE, "application/json")], with_body(app, account, body, count).await?).into_response())
}

/// A list of tokens can be large, and stays in memory until its client has read it.
struct Held {
    json: Vec<u8>,
    _memory: Option<Share>,
}

impl AsRef<[u8]> for Held {
    fn as_ref(&self) -> &[u8] {
        &self.json
    }
}

/// Reads a body, and then parses it and works on it where blocking is allowed.
async fn with_body<F: Format, T: Send + 'static>(
    app: App,
    account: Account,
    body: Body,
    work: impl FnOnce(&Service, &Account, Asked<F>) -> Result<T> + Send + 'static,
) -> Result<T> {
    let (mut received, span) = (app.intake.read(&account, body).await?, tracing::Span::current());
    let work = move || {
        let (_entered, body) = (span.enter(), tallow_api::Body::<F>::parse(received.bytes())?);
        let (model, is_streamed, bytes) = (app.service.model(&account, body.model())?, body.is_streamed(), body.bytes);
        model.check_format(&body.format)?;
        let (request, writer) = body.translate(&model.card.id)?;
        let memory = app.intake.hold(&account, bytes)?;
        if request.attachments().next().is_some() {
            received.shrink_to(request.text_bytes());
        }
        work(&app.service, &account, Asked { model, request, writer, is_streamed, memory })
    };
    tokio::task::spawn_blocking(work).await.map_err(Error::internal)?
}

fn event_stream(events: Events, mut writer: impl Writer, memory: Option<Share>) -> Response {
    let mut opening = Frames::default();
    writer.open(events.prompt_tokens, &mut opening);
    let rest = stream::unfold((events, writer, memory), |(mut events, mut writer, memory)| async {
        let mut frames = Frames::default();
        match tokio::time::timeout(KEEP_ALIVE, events.next()).await {
            Ok(ready) => ready?.into_iter().for_each(|event| writer.write(event, &mut frames)),
            Err(_) => writer.keep_alive(&mut frames),
        }
        Some((frames, (events, writer, memory)))
    });
    let headers = [
        (header::CONTENT_TYPE.as_str(), "text/event-stream"),
        (header::CACHE_CONTROL.as_str(), "no-cache"),
        // Without this, nginx holds frames back.
        ("x-accel-buffering", "no"),
    ];
    let chunks = stream::iter([opening]).chain(rest).map(|frames| Ok::<_, Infallible>(frames.into_bytes()));
    (headers, Body::from_stream(chunks)).into_response()
}
