//! Compiles rules for one model, and remembers the results.

use std::sync::Arc;
use std::time::Duration;

use blake3::Hash;
use llguidance::ParserFactory;
use llguidance::api::ParserLimits;
use llguidance::toktrie::TokEnv;
use moka::sync::Cache;

use crate::stack::with_deep_stack;
use crate::vocabulary::Vocabulary;
use crate::{Error, Matcher, Result, Rule, Scope, lark};

const CACHE_BYTES: u64 = 128 << 20;

pub struct Compiler {
    factory: ParserFactory,
    vocabulary: Arc<Vocabulary>,
    cache: Cache<Hash, Arc<Compiled>>,
}

struct Compiled {
    fresh: Matcher,
    took: Duration,
}

impl Compiled {
    /// llguidance does not say what all its tables take, and a short rule can make large ones. They grow with the work.
    fn bytes(&self) -> u32 {
        u32::try_from((128 << 10) + 128 * self.took.as_micros()).unwrap_or(u32::MAX)
    }
}

impl Compiler {
    /// `tokens` has each token's bytes. Those of a control token begin with 0xFF, and it is never allowed, except for
    /// `end_tokens` where a rule may end. `tokenize` is the model's tokenizer for plain text.
    pub fn new(
        tokens: &[Vec<u8>],
        end_tokens: &[u32],
        tokenize: impl Fn(&str) -> Vec<u32> + Send + Sync + 'static,
    ) -> Result<Self> {
        let vocabulary = Arc::new(Vocabulary::new(tokens, end_tokens, Box::new(tokenize))?);
        let factory = ParserFactory::new_simple(&(vocabulary.clone() as TokEnv));
        let mut factory = factory.map_err(|error| Error::summary("the vocabulary can't be indexed", error))?;
        *factory.quiet().limits_mut() = ParserLimits {
            // After a comma, any of an object's optional keys may come.
            max_items_in_row: 20_000,
            step_max_items: 200_000,
            initial_lexer_fuel: 2_000_000,
            step_lexer_fuel: 1_000_000,
            verbose_errors: false,
            ..ParserLimits::default()
        };
        let weight = |_: &Hash, compiled: &Arc<Compiled>| compiled.bytes();
        let cache = Cache::builder().max_capacity(CACHE_BYTES).weigher(weight).build();
        Ok(Self { factory, vocabulary, cache })
    }

    /// Blocks while a new rule is compiled.
    pub fn compile(&self, rule: &Rule, scope: Scope) -> Result<Matcher> {
        let compiled = self.cache.try_get_with(rule.key(scope), || with_deep_stack(|| self.build(rule)).map(Arc::new));
        Ok(compiled.map_err(Arc::unwrap_or_clone)?.fresh.clone())
    }

    fn build(&self, rule: &Rule) -> Result<Compiled> {
        let start = thread_time();
        let grammar = lark::write(rule)?;
        let parser = self.factory.create_parser(grammar).map_err(|error| Error::summary("invalid grammar", error))?;
        Ok(Compiled {
            fresh: Matcher::new(parser, self.vocabulary.clone())?,
            took: thread_time().saturating_sub(start),
        })
    }
}

/// The clock's time would make the same grammar weigh many times as much on a busy machine.
fn thread_time() -> Duration {
    cfg_select! {
        unix => rustix::time::clock_gettime(rustix::time::ClockId::ThreadCPUTime).try_into().unwrap_or_default(),
        _ => std::time::UNIX_EPOCH.elapsed().unwrap_or_default(),
    }
}
