//! Sorts a turn's text into reasoning, answer and calls, the same way however it is cut into pieces.

use crate::Shape;
use crate::dialect::{Dialect, pattern};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// Only whitespace so far, and reasoning may still open.
    Start,
    /// Outside the markers of a dialect that frames everything.
    Between,
    Reasoning,
    /// The answer is next, less its leading whitespace.
    BeforeAnswer,
    Answer,
    /// From the opening marker to the end of the turn.
    Calls,
}

/// Text, and which of `Reasoning`, `Answer` and `Calls` it belongs to.
pub type Part = (Place, String);

#[derive(Clone)]
pub struct Channels {
    dialect: &'static Dialect,
    expects: Expects,
    /// What gives away a call to each tool, when its opening marker is missing.
    bare_heads: Vec<String>,
    place: Place,
    /// Whitespace, which is dropped if a marker follows.
    blank: String,
    /// The start of what may be a marker.
    unread: String,
    has_reasoned: bool,
}

#[derive(Clone, Copy)]
struct Expects {
    reasoning: bool,
    calls: bool,
    /// Markers within a JSON answer are just its strings.
    json: bool,
}

impl Channels {
    pub fn new(dialect: &'static Dialect, reasons: bool, shape: &Shape, start: Place) -> Self {
        let expects = Expects { reasoning: reasons, calls: !shape.tools.is_empty(), json: shape.schema.is_some() };
        let bare_heads = shape
            .tools
            .iter()
            .filter_map(|tool| Some(pattern::fill(dialect.bare_head()?.0, &[("name", &tool.spelling)])));
        let (bare_heads, blank, unread) = (bare_heads.collect(), String::new(), String::new());
        let mut channels = Self { dialect, expects, bare_heads, place: start, blank, unread, has_reasoned: false };
        if start == Place::Start && channels.exits().next().is_none() {
            channels.place = Place::Answer;
        }
        channels
    }

    pub fn place(&self) -> Place {
        self.place
    }

    /// Only a dialect that frames its answers can go back from one to reasoning.
    pub fn is_past_reasoning(&self) -> bool {
        self.place == Place::Answer && self.dialect.answer.is_none()
    }

    pub fn unread(&self) -> &str {
        &self.unread
    }

    /// The bytes held back that may yet join the answer.
    pub fn undecided(&self) -> usize {
        match self.place {
            Place::Start | Place::BeforeAnswer | Place::Answer => self.blank.len() + self.unread.len(),
            Place::Between | Place::Reasoning | Place::Calls => 0,
        }
    }

    /// The markers that count here, and where each leads.
    fn exits(&self) -> impl Iterator<Item = (&str, Place)> {
        let Dialect { thinking, answer: frame, open, .. } = self.dialect;
        let think = self.expects.reasoning.then_some((thinking.open, Place::Reasoning));
        let call = (self.expects.calls && !open.is_empty()).then_some((*open, Place::Calls));
        let enter = frame.as_ref().map(|frame| (frame.open, Place::BeforeAnswer));
        let leave = frame.as_ref().map(|frame| (frame.close, Place::Between));
        let after_thinking = if frame.is_some() { Place::Between } else { Place::BeforeAnswer };
        let exits = match self.place {
            Place::Start | Place::Between => [think, call, enter],
            Place::Reasoning => [Some((thinking.close, after_thinking)), None, None],
            Place::BeforeAnswer => [call, leave, None],
            Place::Answer if !self.expects.json => [call, leave, None],
            Place::Answer | Place::Calls => [None; 3],
        };
        let bare_heads =
            if matches!(self.place, Place::Start | Place::BeforeAnswer) { &self.bare_heads[..] } else { &[] };
        exits.into_iter().flatten().chain(bare_heads.iter().map(|head| (head.as_str(), Place::Calls)))
    }

    pub fn push(&mut self, piece: &str) -> Vec<Part> {
        self.unread.push_str(piece);
        let mut parts = Vec::new();
        loop {
            let (at, exit) = self.find_exit().unwrap_or((self.unread.len(), None));
            if self.begin_answer(at) {
                continue;
            }
            parts.extend(self.pass(at));
            let Some((len, next)) = exit else { return parts };
            if next != Place::Calls {
                self.unread.drain(..len);
            } else if !self.unread.starts_with(self.dialect.open) {
                self.unread.insert_str(0, &[self.dialect.open, self.dialect.start].concat());
            }
            self.blank.clear();
            self.place = next;
        }
    }

    /// Where the first marker may start, and its length and destination if all of it is there.
    fn find_exit(&self) -> Option<(usize, Option<(usize, Place)>)> {
        self.unread.char_indices().find_map(|(at, _)| {
            let rest = &self.unread[at..];
            let (marker, next) =
                self.exits().find(|(marker, _)| rest.starts_with(marker) || marker.starts_with(rest))?;
            Some((at, rest.starts_with(marker).then_some((marker.len(), next))))
        })
    }

    /// Gives up what was held back, now that no marker can follow.
    pub fn finish(&mut self) -> Vec<Part> {
        self.begin_answer(self.unread.len());
        let rest = self.pass(self.unread.len());
        let keeps_blank = matches!(self.place, Place::Start | Place::Answer) && !self.blank.is_empty();
        rest.into_iter().chain(keeps_blank.then(|| (Place::Answer, std::mem::take(&mut self.blank)))).collect()
    }

    /// The answer begins with the first thing that is neither whitespace nor a marker.
    fn begin_answer(&mut self, len: usize) -> bool {
        let words = self.unread[..len].trim_start().len();
        let begins = words > 0 && matches!(self.place, Place::Start | Place::BeforeAnswer);
        if begins && std::mem::replace(&mut self.place, Place::Answer) == Place::BeforeAnswer {
            self.unread.drain(..len - words);
        }
        begins
    }

    /// Reads `len` bytes that hold no marker.
    fn pass(&mut self, len: usize) -> Option<Part> {
        let text: String = self.unread.drain(..len).collect();
        let text = match self.place {
            Place::Between | Place::BeforeAnswer => "",
            Place::Reasoning if !self.has_reasoned => text.trim_start(),
            _ => &text,
        };
        let words = if self.exits().next().is_some() { text.trim_end() } else { text };
        let part = (!words.is_empty()).then(|| (self.place, std::mem::take(&mut self.blank) + words));
        self.blank.push_str(&text[words.len()..]);
        self.has_reasoned |= matches!(part, Some((Place::Reasoning, _)));
        part
    }
}
