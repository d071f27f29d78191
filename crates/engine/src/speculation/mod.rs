//! Guesses at sequences' next tokens, so that one step can yield several.
//!
//! A guess only decides which rows are computed. Each token is still sampled from the model's own logits, so on a
//! CPU no answer changes. A row is added while its chance of being right is worth more time than the row takes.

mod balance;
mod corpus;
mod cost;
mod draft_model;
mod economy;
mod forecast;
mod glossary;
mod history;
mod notes;

use tallow_kernels::Backend;
use tallow_model::Model;
use tallow_scheduler::SequenceId;

use self::draft_model::{DraftModel, SEATS};
use self::economy::Economy;
pub use self::economy::Outcome;
pub use self::glossary::Glossary;
use self::history::History;
pub use self::notes::Notes;
use crate::Error;
use crate::budget::RUNNING_SEQUENCES;
use crate::sequence::Sequence;

pub const LONGEST_DRAFT: usize = 32;
/// The tokens over which a draft model must earn back what it takes to read a sequence.
const HORIZON: usize = 64;

/// Where drafts come from. By default, from the job's own text and its scope's earlier jobs.
#[derive(Default)]
pub struct Speculation {
    /// A small model, as one more source.
    pub model: Option<Box<dyn Model>>,
    /// Needed if that has another tokenizer.
    pub glossary: Option<Glossary>,
    /// The length of every draft, up to [`LONGEST_DRAFT`]; zero turns speculation off. By default it follows what pays.
    pub tokens: Option<usize>,
}

pub type Member<'a> = (SequenceId, &'a mut Sequence);

pub struct Speculator {
    fixed_tokens: Option<usize>,
    vocab_size: usize,
    history: History,
    model: Option<DraftModel>,
    economy: Economy,
    /// Whether the draft model has run for the step under way.
    has_modelled: bool,
}

impl Speculator {
    pub fn new(speculation: Speculation, vocab_size: usize, backend: &dyn Backend) -> Result<Self, Error> {
        let Speculation { model, glossary, tokens: fixed_tokens } = speculation;
        let model = model.map(|model| {
            let glossary = glossary.unwrap_or_else(|| Glossary::identity(vocab_size, model.vocab_size()));
            DraftModel::new(model, glossary, backend)
        });
        let (history, economy) = (History::default(), Economy::new(backend.accelerator().is_some()));
        Ok(Self { fixed_tokens, vocab_size, history, model: model.transpose()?, economy, has_modelled: false })
    }

    /// Looks for matches. Returns whether drafts are likely to pay in a step that has `rows` without them.
    pub fn consider(&mut self, members: &mut [Member], rows: usize) -> bool {
        if self.fixed_tokens == Some(0) || !self.pays(1.0, rows, 0) {
            return false;
        }
        for (_, sequence) in members.iter_mut() {
            sequence.notes.review();
            if self.fixed_tokens.is_some() || self.economy.matching.is_solvent() {
                let most = self.longest(sequence);
                sequence.notes.look_up(self.history.of(sequence.scope), most, self.vocab_size);
            }
        }
        let chances: f32 = self.choose(members, rows).iter().map(|&(chance, _)| chance).sum();
        let least = if self.fixed_tokens.is_some() { 0.0 } else { self.economy.detour * rows as f32 };
        chances > least || !self.worth_modelling(members, rows).is_empty()
    }

    /// The drafts for the members that have just been considered.
    pub fn draft(&mut self, members: &mut [Member], rows: usize) -> Vec<(SequenceId, Vec<u32>)> {
        if let Err(error) = self.run_model(members, rows) {
            tracing::error!(%error, "the draft model failed, and is no longer used");
            self.model = None;
        }
        let mut lengths = vec![0; members.len()];
        self.choose(members, rows).into_iter().for_each(|(_, at)| lengths[at] += 1);
        let draft = |((id, sequence), len): (&Member, usize)| (*id, sequence.notes.best().tokens().take(len).collect());
        members.iter().zip(lengths).filter(|&(_, len)| len > 0).map(draft).collect()
    }

    fn run_model(&mut self, members: &mut [Member], rows: usize) -> Result<(), Error> {
        let present: Vec<_> = members.iter().map(|&(id, _)| id).collect();
        loop {
            let guessing = self.worth_modelling(members, rows);
            let Some(model) = self.model.as_mut().filter(|_| !guessing.is_empty()) else { return Ok(()) };
            self.has_modelled = true;
            let texts: Vec<_> = guessing.iter().map(|&at| (members[at].0, &members[at].1.notes)).collect();
            for (logits, at) in model.run(&texts, &present)?.into_iter().zip(guessing) {
                if !members[at].1.guess(&logits[..logits.len().min(self.vocab_size)]) {
                    return Ok(());
                }
            }
        }
    }

    pub fn record(&mut self, outcome: &Outcome) {
        let has_modelled = std::mem::take(&mut self.has_modelled);
        self.model.iter_mut().filter(|_| !has_modelled && outcome.rows <= SEATS).for_each(|model| model.cost.fade());
        self.economy.record(outcome, has_modelled);
    }

    /// See [`Economy::record_plain`].
    pub fn record_plain(&mut self, seconds: f32, has_waited: bool) {
        self.model.iter_mut().for_each(|model| model.cost.fade());
        self.economy.record_plain(seconds, has_waited);
    }

    /// Keeps a finished sequence's text for its account's later ones. What was cached has been kept before.
    pub fn remember(&mut self, sequence: &Sequence) {
        if self.fixed_tokens != Some(0) {
            self.history.add(sequence.scope, &sequence.notes.text.tokens[sequence.cached_tokens()..]);
        }
    }

    fn longest(&self, sequence: &Sequence) -> usize {
        self.fixed_tokens.unwrap_or(LONGEST_DRAFT).min(LONGEST_DRAFT).min(sequence.tokens_left.saturating_sub(1))
    }

    fn pays(&self, chance: f32, rows: usize, drafted: usize) -> bool {
        self.fixed_tokens.is_some() || self.economy.gain(chance, rows, drafted) > 0.0
    }

    /// The guesses that pay for their rows, likeliest first, each as its chance and its member's index.
    fn choose(&self, members: &[Member], rows: usize) -> Vec<(f32, usize)> {
        let guesses =
            (0..members.len()).flat_map(|at| members[at].1.notes.best().chances().map(move |chance| (chance, at)));
        let mut guesses: Vec<_> = guesses.collect();
        guesses.sort_by(|a, b| b.0.total_cmp(&a.0));
        let paying = guesses.iter().enumerate().take_while(|&(drafted, &(chance, _))| self.pays(chance, rows, drafted));
        // A device has room for only so many rows of logits.
        guesses.truncate(paying.count().min(RUNNING_SEQUENCES.saturating_sub(members.len())));
        guesses
    }

    /// The indices of the members for which one more pass of the draft model pays.
    fn worth_modelling(&self, members: &[Member], rows: usize) -> Vec<usize> {
        let is_allowed = members.len() <= SEATS && (self.fixed_tokens.is_some() || self.economy.modelling.is_solvent());
        let Some(model) = self.model.as_ref().filter(|_| is_allowed) else { return Vec::new() };
        let drafted: usize = members.iter().map(|(_, sequence)| sequence.notes.modelled.tokens().len()).sum();
        let gain = |at: usize| {
            let (id, Sequence { notes, tokens_left, .. }) = (members[at].0, &*members[at].1);
            let (guessed, chance) = (notes.modelled.tokens().len(), notes.modelled.next_chance());
            let is_outdone = guessed == 0 && notes.matched.chances().next().is_some_and(|matched| matched > chance);
            if guessed >= self.longest(members[at].1) || is_outdone {
                return None;
            }
            let backlog = if guessed == 0 { model.backlog(id, notes) } else { 1 };
            let reading = (model.cost.of(backlog) - model.cost.of(1)) / HORIZON.min(*tokens_left) as f32;
            // The members before it may each add a row too.
            let gain = self.economy.gain(chance, rows, drafted + at) - reading;
            (gain > 0.0 || self.fixed_tokens.is_some()).then_some((at, gain))
        };
        let (keen, gains): (Vec<_>, Vec<f32>) = (0..members.len()).filter_map(gain).unzip();
        let detour = if drafted == 0 { self.economy.detour * self.economy.cost.of(rows) / 2.0 } else { 0.0 };
        let pays = gains.iter().sum::<f32>() > model.cost.of(keen.len()) + detour;
        if pays || self.fixed_tokens.is_some() { keen } else { Vec::new() }
    }
}
