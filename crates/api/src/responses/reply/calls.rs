//! The items of calls: those to the client's tools, and the server's own searches.

use serde_json::json;
use tallow_chat::{Input, Search, ToolCall};

use super::ResponsesWriter;
use crate::Frames;
use crate::responses::object::{Callee, Content, OutputItem, Status};
use crate::responses::search::SearchCall;
use crate::responses::stream::Fields;
use crate::responses::tools::TOOL_SEARCH;

impl ResponsesWriter {
    pub(super) fn call(&mut self, ToolCall { id: call_id, name, input }: ToolCall, out: &mut Frames) {
        let is_search = self.extras.has_search && name.is(TOOL_SEARCH);
        let callee = Callee { call_id, namespace: name.namespace, name: name.name };
        match input {
            Input::Json(json) if is_search => {
                let arguments = serde_json::from_str(&json).unwrap_or_default();
                self.begin(
                    "tsc_",
                    Content::ToolSearchCall { call_id: callee.call_id, execution: "client", arguments },
                    out,
                );
            }
            Input::Json(json) => {
                self.begin("fc_", Content::FunctionCall { callee, arguments: String::new() }, out);
                self.fill_call("response.function_call_arguments", "arguments", json, out);
            }
            Input::Text(text) => {
                self.begin("ctc_", Content::CustomToolCall { callee, input: String::new() }, out);
                self.fill_call("response.custom_tool_call_input", "input", text, out);
            }
        }
        self.end(Status::Completed, out);
    }

    fn fill_call(&mut self, stem: &str, field: &str, text: String, out: &mut Frames) {
        let Some(OutputItem { id, content, .. }) = &mut self.open else { return };
        if let Content::FunctionCall { callee, arguments: place } | Content::CustomToolCall { callee, input: place } =
            content
        {
            let at = Fields { output_index: Some(self.response.output.len()), item_id: Some(id), ..Fields::default() };
            self.stream.send(&format!("{stem}.delta"), Fields { delta: Some(&text), ..at }, out);
            let whole = json!({"name": callee.name, field: text});
            self.stream.send(&format!("{stem}.done"), Fields { other: Some(&whole), ..at }, out);
            *place = text;
        }
    }

    pub(super) fn begin_search(&mut self, query: String, out: &mut Frames) {
        self.begin("ws_", Content::WebSearchCall(SearchCall::new(query, None)), out);
        self.report_search("in_progress", out);
        self.report_search("searching", out);
    }

    pub(super) fn end_search(&mut self, Search { query, outcome, .. }: Search, out: &mut Frames) {
        let status = if outcome.is_ok() { Status::Completed } else { Status::Failed };
        if let Some(Content::WebSearchCall(call)) = self.content() {
            *call = SearchCall::new(query, outcome.ok());
        }
        if status == Status::Completed {
            self.report_search("completed", out);
        }
        self.end(status, out);
    }

    fn report_search(&mut self, stage: &str, out: &mut Frames) {
        let (output_index, item_id) =
            (Some(self.response.output.len()), self.open.as_ref().map(|item| item.id.as_str()));
        let fields = Fields { output_index, item_id, ..Fields::default() };
        self.stream.send(&format!("response.web_search_call.{stage}"), fields, out);
    }
}
