//! The numbered events of a stream, and the places in the response that they speak of.

use serde::Serialize;
use serde_json::{Value, json};

use super::object::{OutputItem, OutputPart, Response};
use crate::Frames;
use crate::openai::Logprob;

#[derive(Default)]
pub struct Stream {
    sequence_number: usize,
}

/// Every field that some event has.
#[derive(Clone, Copy, Default, Serialize)]
pub struct Fields<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub response: Option<&'a Response>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub output_index: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub item: Option<&'a OutputItem>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub item_id: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub content_index: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub summary_index: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub part: Option<&'a OutputPart>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub delta: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub text: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub logprobs: Option<&'a [Logprob]>,
    #[serde(flatten)]
    pub other: Option<&'a Value>,
}

/// An item's one part in its `content`, or in its `summary`.
#[derive(Clone, Copy)]
pub struct PartAt<'a> {
    pub output_index: usize,
    pub item_id: &'a str,
    pub part: &'a OutputPart,
}

impl Stream {
    pub fn send(&mut self, name: &str, fields: Fields, out: &mut Frames) {
        #[derive(Serialize)]
        struct Numbered<'a> {
            sequence_number: usize,
            #[serde(flatten)]
            fields: Fields<'a>,
        }
        out.event(name, Numbered { sequence_number: self.sequence_number, fields });
        self.sequence_number += 1;
    }

    pub fn begin_part(&mut self, at: PartAt, out: &mut Frames) {
        let (part, _, fields) = at.describe();
        self.send(&format!("{part}.added"), Fields { part: Some(at.part), ..fields }, out);
    }

    pub fn extend_part(&mut self, at: PartAt, delta: &str, logprobs: &[Logprob], out: &mut Frames) {
        let (_, text, fields) = at.describe();
        let logprobs = at.part.notes.as_ref().map(|_| logprobs);
        self.send(&format!("{text}.delta"), Fields { delta: Some(delta), logprobs, ..fields }, out);
    }

    pub fn annotate_part(&mut self, at: PartAt, out: &mut Frames) {
        for (index, annotation) in at.part.notes.iter().flat_map(|notes| &notes.annotations).enumerate() {
            let other = json!({"annotation_index": index, "annotation": annotation});
            self.send("response.output_text.annotation.added", Fields { other: Some(&other), ..at.describe().2 }, out);
        }
    }

    pub fn end_part(&mut self, at: PartAt, out: &mut Frames) {
        let (part, text, fields) = at.describe();
        let logprobs = at.part.notes.as_ref().map(|notes| &notes.logprobs[..]);
        self.send(&format!("{text}.done"), Fields { text: Some(&at.part.text), logprobs, ..fields }, out);
        self.send(&format!("{part}.done"), Fields { part: Some(at.part), ..fields }, out);
    }
}

impl<'a> PartAt<'a> {
    /// The stems of the events about the part and about its text, and the fields that locate it.
    fn describe(self) -> (&'static str, &'static str, Fields<'a>) {
        let item = Fields { output_index: Some(self.output_index), item_id: Some(self.item_id), ..Fields::default() };
        let (content, summary) = (Fields { content_index: Some(0), ..item }, Fields { summary_index: Some(0), ..item });
        match self.part.r#type {
            "summary_text" => ("response.reasoning_summary_part", "response.reasoning_summary_text", summary),
            "reasoning_text" => ("response.content_part", "response.reasoning_text", content),
            _ => ("response.content_part", "response.output_text", content),
        }
    }
}
