//! Tokenizers of other kinds than the fixture's, and broken ones.

use serde_json::{Map, Value, json};
use tallow_chat::{ChatFormat, Event, FormatSource, Message, Request, Scope, Turn};

const END: u32 = 256;
const HELLO: u32 = 257;

/// As Llama 2's is laid out, with one word.
fn sentencepiece() -> Value {
    let words = [("</s>", END), ("▁Hello", HELLO), ("▁", 258)].map(|(word, id)| (word.to_owned(), id.into()));
    let vocab: Map<_, _> = (0..256).map(|byte| (format!("<0x{byte:02X}>"), byte.into())).chain(words).collect();
    let replace = json!({"type": "Replace", "pattern": {"String": "▁"}, "content": " "});
    let strip = json!({"type": "Strip", "content": " ", "start": 1, "stop": 0});
    json!({
        "added_tokens": [{
            "id": END, "content": "</s>", "special": true,
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
        }],
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": false},
        "decoder": {"type": "Sequence", "decoders": [replace, {"type": "ByteFallback"}, {"type": "Fuse"}, strip]},
        "model": {"type": "BPE", "byte_fallback": true, "vocab": vocab, "merges": []},
    })
}

fn format(tokenizer: Value) -> Result<ChatFormat, String> {
    let template = Some("{% for message in messages %}{{ message.content }}{% endfor %}".into());
    ChatFormat::new(FormatSource { tokenizer, template, end_tokens: vec![END], ..FormatSource::default() })
}

#[test]
fn a_first_word_keeps_its_space_only_in_a_turn_that_is_continued() {
    let model = format(sentencepiece()).unwrap();
    let first_event = |request: Request| {
        let (shape, prompt) = (model.shape(&request, Scope::default()).unwrap(), model.prompt(&request).unwrap());
        model.listen(&request, shape, &prompt, 9).unwrap().0.push(HELLO, None, None).remove(0)
    };
    let text = |text: &str| Event::Text { text: text.into(), scores: Vec::new() };
    let mut messages = vec![Message::User("Hi".into())];
    assert_eq!(first_event(Request { messages: messages.clone(), ..Request::default() }), text("Hello"));
    messages.push(Message::Assistant(Turn { text: "Oh".into(), ..Turn::default() }));
    assert_eq!(first_event(Request { messages, continues_turn: true, ..Request::default() }), text(" Hello"));
}

#[test]
fn a_broken_token_is_named() {
    let refusal = |edit: fn(&mut Value)| {
        let mut tokenizer = sentencepiece();
        edit(&mut tokenizer);
        format(tokenizer).err().unwrap()
    };
    assert!(refusal(|json| json["added_tokens"][0]["id"] = u32::MAX.into()).contains("id 4294967295"));
    assert!(refusal(|json| json["model"]["vocab"]["▁"] = u32::MAX.into()).contains("id 4294967295"));
    assert!(refusal(|json| json["model"]["vocab"]["<0xZZ>"] = 259.into()).contains("<0xZZ>"));
}
