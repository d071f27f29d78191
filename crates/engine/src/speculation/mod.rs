//! Guesses at sequences' next tokens, so that one step can yield several.
//!
//! A guess only decides which rows are computed. Each token is still sampled from the model's own logits, so no
//! answer changes. A row is added while its chance of being right is worth more time than the row takes.

mod balance;
mod corpus;
mod cost;
mod draft_model;
mod forecast;
mod history;
mod notes;

use tallow_kernels::Backend;
use tallow_model::Model;
use tallow_scheduler::SequenceId;

use self::balance::Balance;
use self::cost::Cost;
use self::draft_model::{DraftModel, SEATS};
use self::history::History;
pub use self::notes::Notes;
use crate::Error;
use crate::sequence::Sequence;

pub const LONGEST_DRAFT: usize = 32;
/// The tokens over which a draft model must earn back what it takes to read a sequence.
const HORIZON: usize = 64;
/// What a GPU loses by waiting for a step's logits and not running ahead, as a share of the step. A cautious estimate.
const GPU_DETOUR: f32 = 0.3;

/// Where drafts come from. By default, from the job's own text and its scope's earlier jobs.
#[derive(Default)]
pub struct Speculation {
    /// A small model with the same tokenizer, as one more source.
    pub model: Option<Box<dyn Model>>,
    /// The length of every draft, up to 32; zero turns speculation off. By default it follows what pays.
    pub tokens: Option<usize>,
}

pub type Member<'a> = (SequenceId, &'a mut Sequence);

/// What came of a step on the host.
pub struct Outcome {
    /// Rows that the step would have had anyway, and rows of drafts.
    pub rows: (usize, usize),
    /// Tokens that were sampled from drafts' rows.
    pub gained: usize,
    /// Those of them that must be computed again, as a slot can't keep part of a draft.
    pub redone: usize,
    /// The step's own time, and that with the drafting before it.
    pub seconds: (f32, f32),
}

pub struct Speculator {
    fixed_tokens: Option<usize>,
    vocab_size: usize,
    history: History,
    model: Option<DraftModel>,
    cost: Cost,
    detour: f32,
    /// Lately, how long the tokens would have taken without drafts, and how long they took.
    recent_seconds: (f32, f32),
    matching: Balance,
    modelling: Balance,
    /// Whether the draft model has run for the step under way.
    has_modelled: bool,
}

impl Speculator {
    pub fn new(
        Speculation { model, tokens }: Speculation,
        vocab_size: usize,
        backend: &dyn Backend,
    ) -> Result<Self, Error> {
        let (knee, detour) = if backend.accelerator().is_some() { (64.0, GPU_DETOUR) } else { (7.0, 0.0) };
        let model = model.map(|model| DraftModel::new(model, backend, Cost::new(knee, 1e-7))).transpose()?;
        let (history, matching, modelling, has_modelled) = Default::default();
        let (cost, recent_seconds, fixed_tokens) = (Cost::new(knee, 1e-3), (1e-6, 1e-6), tokens);
        Ok(Self {
            fixed_tokens,
            vocab_size,
            history,
            model,
            cost,
            detour,
            recent_seconds,
            matching,
            modelling,
            has_modelled,
        })
    }

    /// Looks for matches. Returns whether drafts are likely to pay in a step that has `rows` without them.
    pub fn consider(&mut self, members: &mut [Member], rows: usize) -> bool {
        if self.fixed_tokens == Some(0) || !self.pays(1.0, rows, 0) {
            return false;
        }
        for (_, sequence) in members.iter_mut() {
            let most =
                if self.fixed_tokens.is_some() || self.matching.is_solvent() { self.longest(sequence) } else { 0 };
            sequence.notes.look_up(self.history.of(sequence.scope), most, self.vocab_size);
        }
        let chances: f32 = self.choose(members, rows).iter().map(|&(chance, _)| chance).sum();
        let least = if self.fixed_tokens.is_some() { 0.0 } else { self.detour * rows as f32 };
        chances > least || !self.worth_modelling(members, rows).is_empty()
    }

    /// The drafts for the members that have just been considered.
    pub fn draft(&mut self, members: &mut [Member], rows: usize) -> Result<Vec<(SequenceId, Vec<u32>)>, Error> {
        let present: Vec<_> = members.iter().map(|&(id, _)| id).collect();
        for _ in 0..LONGEST_DRAFT {
            let guessing = self.worth_modelling(members, rows);
            let Some(model) = self.model.as_mut().filter(|_| !guessing.is_empty()) else { break };
            self.has_modelled = true;
            let texts: Vec<_> =
                guessing.iter().map(|&at| (members[at].0, members[at].1.notes.modelled_text())).collect();
            for (at, logits) in guessing.into_iter().zip(model.run(&texts, &present)?) {
                members[at].1.guess(&logits[..logits.len().min(self.vocab_size)]);
            }
        }
        let mut lengths = vec![0; members.len()];
        self.choose(members, rows).into_iter().for_each(|(_, at)| lengths[at] += 1);
        let draft = |((id, sequence), len): (&Member, usize)| (*id, sequence.notes.best().tokens().take(len).collect());
        Ok(members.iter().zip(lengths).filter(|&(_, len)| len > 0).map(draft).collect())
    }

    pub fn record(&mut self, Outcome { rows: (rows, drafted), gained, redone, seconds: (step, whole) }: Outcome) {
        self.cost.observe(rows + drafted, step);
        let has_modelled = std::mem::take(&mut self.has_modelled);
        self.model.iter_mut().filter(|_| !has_modelled && rows <= SEATS).for_each(|model| model.cost.fade());
        let taken = whole + self.cost.of(rows + redone) - self.cost.of(rows);
        let unaided = match drafted > 0 || has_modelled {
            // Going by this step's own time cancels its noise.
            true => {
                step * self.cost.of(rows) / self.cost.of(rows + drafted) * (rows + gained) as f32
                    / rows as f32
                    / (1.0 + self.detour)
            }
            false => taken,
        };
        self.modelling.enter(taken, if has_modelled { unaided - taken } else { 0.0 });
        self.matching.enter(taken, if has_modelled { 0.0 } else { unaided - taken });
        // A long step, such as a prompt's, counts no more than a short one.
        self.recent_seconds =
            (self.recent_seconds.0 * 0.95 + unaided / step, self.recent_seconds.1 * 0.95 + taken / step);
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

    /// The seconds that a token takes now, which is what a right guess saves.
    fn worth(&self, rows: usize) -> f32 {
        self.cost.of(rows) / rows as f32 * (self.recent_seconds.1 / self.recent_seconds.0).min(1.0)
    }

    fn pays(&self, chance: f32, rows: usize, drafted: usize) -> bool {
        self.fixed_tokens.is_some() || chance * self.worth(rows) > self.cost.of_row_after(rows + drafted)
    }

    /// The guesses that pay for their rows, likeliest first, each as its chance and its member's index.
    fn choose(&self, members: &[Member], rows: usize) -> Vec<(f32, usize)> {
        let guesses =
            (0..members.len()).flat_map(|at| members[at].1.notes.best().chances().map(move |chance| (chance, at)));
        let mut guesses: Vec<_> = guesses.collect();
        guesses.sort_by(|a, b| b.0.total_cmp(&a.0));
        let paying = guesses.iter().enumerate().take_while(|&(drafted, &(chance, _))| self.pays(chance, rows, drafted));
        guesses.truncate(paying.count());
        guesses
    }

    /// The indices of the members for which one more pass of the draft model pays.
    fn worth_modelling(&self, members: &[Member], rows: usize) -> Vec<usize> {
        let is_allowed = members.len() <= SEATS && (self.fixed_tokens.is_some() || self.modelling.is_solvent());
        let Some(model) = self.model.as_ref().filter(|_| is_allowed) else { return Vec::new() };
        let drafted: usize = members.iter().map(|(_, sequence)| sequence.notes.modelled.tokens().len()).sum();
        let gain = |at: usize| {
            let (id, Sequence { notes, tokens_left, .. }) = (members[at].0, &*members[at].1);
            let (guessed, chance) = (notes.modelled.tokens().len(), notes.modelled.next_chance());
            let is_outdone = guessed == 0 && notes.matched.chances().next().is_some_and(|matched| matched > chance);
            if guessed >= self.longest(members[at].1) || is_outdone {
                return None;
            }
            let backlog = if guessed == 0 { model.backlog(id, &notes.text.tokens) } else { 1 };
            let reading = (model.cost.of(backlog) - model.cost.of(1)) / HORIZON.min(*tokens_left) as f32;
            let gain = chance * self.worth(rows) - self.cost.of_row_after(rows + drafted + at) - reading;
            (gain > 0.0 || self.fixed_tokens.is_some()).then_some((at, gain))
        };
        let (keen, gains): (Vec<_>, Vec<f32>) = (0..members.len()).filter_map(gain).unzip();
        let detour = if drafted == 0 { self.detour * self.cost.of(rows) / 2.0 } else { 0.0 };
        let pays = gains.iter().sum::<f32>() > model.cost.of(keen.len()) + detour;
        if pays || self.fixed_tokens.is_some() { keen } else { Vec::new() }
    }
}
