//! Everything about text that is particular to one model.

use std::sync::Arc;

use serde_json::{Map, Value};
use tallow_grammar::Compiler;
use tallow_sampler::Constraint;

use crate::answer::{CallSyntax, Channels, Place, Utf8Stream};
use crate::built_in::BuiltIn;
use crate::control::unescaped_len;
use crate::dialect::Dialect;
use crate::guide::{Guide, Signposts};
use crate::prompt::{Renderer, images};
use crate::{Answer, Error, ImageFormat, Prompt, Request, Result, Scope, Shape, Vocabulary};

/// What a checkpoint and its card say about text.
#[derive(Default)]
pub struct FormatSource {
    /// `tokenizer.json`
    pub tokenizer: Value,
    /// `tokenizer_config.json`
    pub config: Map<String, Value>,
    /// `chat_template.jinja`, which takes the place of a template in the config.
    pub template: Option<String>,
    /// From `config.json`. It picks a built-in template, if the checkpoint has none.
    pub model_type: String,
    /// Tokens that end a turn, beside the config's `eos_token`.
    pub end_tokens: Vec<u32>,
    /// Overrides the dialect that the template shows.
    pub dialect: Option<String>,
}

pub struct ChatFormat {
    pub vocabulary: Arc<Vocabulary>,
    renderer: Renderer,
    reasons: bool,
    pub(crate) call_syntax: Arc<CallSyntax>,
    signposts: Arc<Signposts>,
    compiler: Compiler,
}

impl ChatFormat {
    pub fn new(
        FormatSource { tokenizer, config, template, model_type, end_tokens, dialect }: FormatSource,
    ) -> Result<Self, String> {
        let in_config = match config.get("chat_template") {
            Some(Value::Array(named)) => named.iter().find(|one| one["name"] == "default").map(|one| &one["template"]),
            single => single,
        };
        let built_in = BuiltIn::find(&model_type, &tokenizer);
        let source = template.or_else(|| Some(in_config?.as_str()?.to_owned()));
        let source = source.or_else(|| Some(built_in?.template(&tokenizer)));
        let source = &source
            .ok_or("no chat template, in chat_template.jinja or tokenizer_config.json: is this a base model?")?;
        let dialect = dialect.as_deref().map(Dialect::named).transpose()?;
        let renderer =
            Renderer::new(source, &config, dialect).map_err(|error| format!("the chat template: {error}"))?;
        let dialect = renderer.dialect;

        let ends: Vec<_> = built_in.map(|format| format.end_of_turn).into_iter().chain(renderer.eos_token()).collect();
        let vocabulary = Vocabulary::new(tokenizer, source, dialect, &ends, &end_tokens);
        let vocabulary = Arc::new(vocabulary.map_err(|error| format!("tokenizer.json: {error}"))?);
        let tokenizer = Arc::clone(&vocabulary);
        let tokenize = move |text: &str| tokenizer.encode_markup(text);
        let compiler = Compiler::new(&vocabulary.grammar_bytes(), &vocabulary.end_tokens, tokenize);
        Ok(Self {
            reasons: renderer.marks_reasoning || vocabulary.id(dialect.thinking.open).is_some(),
            call_syntax: Arc::new(CallSyntax::new(dialect)),
            signposts: Arc::new(Signposts::new(&vocabulary, dialect)),
            compiler: compiler.map_err(|error| format!("tokenizer.json: {error}"))?,
            renderer,
            vocabulary,
        })
    }

    pub fn dialect(&self) -> &'static str {
        self.renderer.dialect.name
    }

    /// Whether the model has a way to mark reasoning.
    pub fn reasons(&self) -> bool {
        self.reasons
    }

    /// Fails on a broken schema, or a choice of tool that can't be met.
    pub fn shape(&self, request: &Request, scope: Scope) -> Result<Shape> {
        Shape::new(request, self.renderer.dialect.sorts_keys, scope)
    }

    pub fn prompt(&self, request: &Request) -> Result<Prompt> {
        self.prompt_with(request, None, |_| Ok(()))
    }

    /// For a model that may take images. `admit` may refuse the text by its bytes, before it is tokenized.
    pub fn prompt_with(
        &self,
        request: &Request,
        images: Option<&dyn ImageFormat>,
        admit: impl Fn(usize) -> Result<()>,
    ) -> Result<Prompt> {
        let (text, start, shown) = self.renderer.render(request, &self.vocabulary.control)?;
        admit(unescaped_len(&text))?;
        let (tokens, images) = match images {
            _ if shown.is_empty() => (self.vocabulary.encode(&text)?, Vec::new()),
            Some(format) => images::encode(&text, shown, format, &self.vocabulary)?,
            None => return Err(Error::invalid("the conversation has an image, and this model takes no images")),
        };
        Ok(Prompt { tokens, images, start })
    }

    /// What reads the turn that follows `prompt`, and what steers it, if anything must. `limit` is its most tokens.
    pub fn listen(
        &self,
        request: &Request,
        shape: Shape,
        prompt: &Prompt,
        limit: usize,
    ) -> Result<(Answer, Option<Box<dyn Constraint>>)> {
        let dialect = self.renderer.dialect;
        let channels = Channels::new(dialect, self.reasons, &shape, prompt.start);
        let grammar =
            shape.rule(dialect, prompt.start).map(|rule| self.compiler.compile(&rule, shape.scope)).transpose();
        let grammar =
            grammar.map_err(|error| Error::invalid(format!("no grammar can be made of this request: {error}")))?;

        let may_reason = self.reasons && !matches!(prompt.start, Place::BeforeAnswer | Place::Answer);
        let free_text = self.signposts.all_but_call.clone().filter(|_| request.bars_calls());
        let guide = (grammar.is_some() || may_reason || free_text.is_some()).then(|| -> Box<dyn Constraint> {
            Box::new(Guide {
                vocabulary: Arc::clone(&self.vocabulary),
                signposts: Arc::clone(&self.signposts),
                characters: Utf8Stream::default(),
                channels: channels.clone(),
                budget: request.thinking_budget(limit),
                spent: 0,
                grammar,
                is_bound: shape.is_bound,
                free_text,
            })
        });
        Ok((Answer::new(self, Arc::new(shape), channels, &request.stop, prompt), guide))
    }
}
