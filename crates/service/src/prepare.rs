//! From a request to a job for the engine, through the checks that come before any work.

use std::num::NonZeroUsize;
use std::ops::RangeInclusive;

use tallow_chat::{
    Answer, Error, ErrorKind, ImageFormat, Message, Part, Prompt, Request, Result, Sampling, Scope, Shape,
};
use tallow_engine::{CacheScope, Job, Settings};

use crate::model::Runner;
use crate::{Card, ServedModel};

const DEFAULT_MAX_TOKENS: usize = 4096;
/// The limit on a request's text, for each token of the context and in all. Prose takes about four.
const TEXT_BYTES_PER_TOKEN: usize = 16;
const TEXT_BYTES: RangeInclusive<usize> = 4 << 20..=16 << 20;
/// How many are counted in a prompt that is too long to run.
const IMAGE_TOKENS: usize = 1 << 20;

/// Also puts the card's own settings into the request.
pub fn check(
    scope: CacheScope,
    ServedModel { card, runner, .. }: &ServedModel,
    request: &mut Request,
) -> Result<Shape> {
    request.effort = request.effort.or(card.effort);
    if card.is_profile() {
        apply_profile(card, request)?;
    }
    request.check(runner.engine.vocab_size())?;
    let shape = runner.format.shape(request, Scope(scope.key()))?;
    // The closer limit waits for the template, which may drop much of this.
    check_text(request.text_bytes(), *TEXT_BYTES.end(), runner.engine.context_length()).map(|()| shape)
}

/// Tokenizing is most of the cost of a refusal, so text that is far too long is refused by its size.
fn check_text(bytes: usize, limit: usize, context: usize) -> Result<()> {
    let how = || format!("as estimated from its {bytes} bytes of text. The limit on those is {limit}");
    if bytes <= limit { Ok(()) } else { Err(too_long(bytes / 4, context, &how())) }
}

/// Agents know the first part of the message, and shorten their history by it.
fn too_long(tokens: usize, context: usize, how: &str) -> Error {
    let first_part = tallow_engine::Error::PromptTooLong { tokens: tokens.max(context), maximum: context - 1 };
    Error::new(ErrorKind::PromptTooLong, format!("{first_part}, {how}"))
}

fn apply_profile(card: &Card, request: &mut Request) -> Result<()> {
    let gives_work = |message: &Message| match message {
        Message::User(content) => !content.is_blank(),
        other => !other.tools().is_empty(),
    };
    if request.messages.is_empty() || request.tools.is_empty() && !request.messages.iter().any(gives_work) {
        return Err(Error::invalid("No user message provided"));
    }
    request.forgives_schemas = true;
    if let Some(instructions) = &card.instructions {
        request.messages.insert(0, Message::System(instructions.clone()));
        // They are no part of a conversation that is kept.
        request.memory.instructions += 1;
    }
    Ok(())
}

pub fn prompt(model: &ServedModel, request: &Request) -> Result<Prompt> {
    let (context, sight) = (model.context_length(), model.runner.sight.as_ref().map(|sight| sight as &dyn ImageFormat));
    let layout = |part: &Part| if let Part::Image(image) = part { Some(sight?.layout(image)) } else { None };
    let rows =
        request.messages.iter().flat_map(Message::parts).filter_map(layout).flatten().map(|(_, rows)| rows).sum();
    if rows > context.max(IMAGE_TOKENS) {
        return Err(too_long(rows, context, "counting its images alone"));
    }
    let limit = (context * TEXT_BYTES_PER_TOKEN).clamp(*TEXT_BYTES.start(), *TEXT_BYTES.end());
    model.format().prompt_with(request, sight, |bytes| check_text(bytes, limit, context))
}

/// For a request that has been checked, and whose attachments have been read.
pub fn job(scope: CacheScope, model: &ServedModel, request: &Request, shape: Shape) -> Result<(Job, Answer)> {
    let (prompt, Runner { format, sampling, engine, sight }) = (prompt(model, request)?, &*model.runner);
    let room = engine.room_after(prompt.tokens.len()).map_err(from_engine)?;
    let default_max_tokens = model.card.default_max_tokens.map_or(DEFAULT_MAX_TOKENS, NonZeroUsize::get);
    let max_tokens = request.max_tokens.unwrap_or(default_max_tokens).min(room);
    let (answer, constraint) = format.listen(request, shape, &prompt, max_tokens)?;
    let job = Job {
        max_tokens,
        stop_tokens: format.vocabulary.end_tokens.clone(),
        ignore_stop_tokens: request.ignore_eos,
        sampling: settings(&request.sampling, &model.card, sampling, request.logprobs),
        constraint,
        embeddings: prompt
            .images
            .into_iter()
            .filter_map(|image| Some(sight.as_ref()?.embedding(scope, image)))
            .collect(),
        ..Job::new(scope, prompt.tokens)
    };
    Ok((job, answer))
}

fn settings(asked: &Sampling, card: &Card, defaults: &Sampling, logprobs: Option<i64>) -> Settings {
    Settings {
        temperature: asked.temperature.or(card.temperature).or(defaults.temperature).unwrap_or(1.0) as f32,
        top_k: asked.top_k.or(defaults.top_k).filter(|&k| k > 0).map(|k| k as usize),
        top_p: asked.top_p.or(card.top_p).or(defaults.top_p).unwrap_or(1.0) as f32,
        min_p: asked.min_p.or(defaults.min_p).unwrap_or(0.0) as f32,
        seed: asked.seed.unwrap_or_else(rand::random),
        presence_penalty: asked.presence_penalty.unwrap_or(0.0) as f32,
        frequency_penalty: asked.frequency_penalty.unwrap_or(0.0) as f32,
        logit_bias: asked.logit_bias.iter().map(|&(token, bias)| (token, bias as f32)).collect(),
        logprobs: logprobs.map(|top| top as usize),
    }
}

pub fn from_engine(error: tallow_engine::Error) -> Error {
    let kind = match error {
        tallow_engine::Error::PromptTooLong { .. } => ErrorKind::PromptTooLong,
        tallow_engine::Error::Invalid(_) => ErrorKind::Invalid,
        tallow_engine::Error::Constraint(_) => ErrorKind::Misfit,
        tallow_engine::Error::Failed(_) => ErrorKind::Internal,
    };
    Error::new(kind, error)
}
