//! One source's guesses at a sequence's next tokens, and how often such guesses have come true.

/// How many guesses' worth of evidence a prior counts for.
const PRIOR_WEIGHT: f32 = 8.0;
/// The most guesses that a rate is in effect taken over, so that it follows the text as that changes.
const MEMORY: f32 = 40.0;

/// A kind of guess.
pub struct Grade {
    least_evidence: f32,
    /// How often it is right in most text.
    prior: f32,
}

pub const fn grade(least_evidence: f32, prior: f32) -> Grade {
    Grade { least_evidence, prior }
}

#[derive(Clone, Copy)]
struct Rate {
    hits: f32,
    weight: f32,
}

impl Rate {
    fn new(hits: f32) -> Self {
        Self { hits, weight: PRIOR_WEIGHT }
    }

    fn observe(&mut self, outcome: f32) {
        self.weight = (self.weight + 1.0).min(MEMORY);
        self.hits += (outcome - self.hits) / self.weight;
    }
}

pub struct Forecast {
    grades: &'static [Grade],
    rates: Vec<Rate>,
    overall: Rate,
    /// The position of the first guess.
    start: usize,
    /// Each token with its grade.
    guesses: Vec<(u32, usize)>,
}

impl Forecast {
    pub fn new(grades: &'static [Grade]) -> Self {
        let rates: Vec<_> = grades.iter().map(|grade| Rate::new(grade.prior)).collect();
        Self { grades, overall: rates[grades.len() / 2], rates, start: 0, guesses: Vec::new() }
    }

    /// Holds the last guesses against what was then written, whether or not they were run, and starts anew.
    pub fn restart(&mut self, text: &[u32]) {
        // A source that has been given up on earns another try.
        if self.guesses.is_empty() {
            self.overall.hits += (self.grades[self.grades.len() / 2].prior - self.overall.hits) / (2.0 * MEMORY);
        }
        for ((guess, grade), &token) in self.guesses.drain(..).zip(&text[self.start..]) {
            self.rates[grade].observe(f32::from(guess == token));
            self.overall.observe(f32::from(guess == token));
            if guess != token {
                break;
            }
        }
        self.start = text.len();
    }

    pub fn push(&mut self, token: u32, evidence: f32) {
        self.guesses.push((token, self.grades.iter().rposition(|grade| evidence >= grade.least_evidence).unwrap_or(0)));
    }

    pub fn tokens(&self) -> impl ExactSizeIterator<Item = u32> {
        self.guesses.iter().map(|&(token, _)| token)
    }

    /// For each guess, the chance that it and all before it are right.
    pub fn chances(&self) -> impl Iterator<Item = f32> {
        self.guesses.iter().scan(1.0, |chance, &(_, grade)| {
            *chance *= self.rates[grade].hits;
            Some(*chance)
        })
    }

    /// The same for one more guess, which has yet to be made.
    pub fn next_chance(&self) -> f32 {
        self.chances().last().unwrap_or(1.0) * self.overall.hits
    }
}
