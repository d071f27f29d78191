//! A model's tokenizer: text to token ids, and ids back to bytes.

use std::collections::HashSet;
use std::ops::Range;

use llguidance::toktrie::TokTrie;
use serde_json::Value;
use tokenizers::{DecodeOptions, EncodeOptions, Tokenizer};

use crate::control::{ControlTokens, SEAM, unescape};
use crate::dialect::Dialect;
use crate::{Error, Result};

const MAX_UNUSED_IDS: u64 = 1 << 18;

pub struct Vocabulary {
    tokenizer: Tokenizer,
    spellings: Vec<Vec<u8>>,
    /// The tokens that a client's text may not become.
    pub(crate) control: ControlTokens,
    control_ids: HashSet<u32>,
    /// The control tokens that add nothing to an answer. The others are markers, and are read as their spelling.
    silent: HashSet<u32>,
    pub end_tokens: Vec<u32>,
}

impl Vocabulary {
    /// Takes the contents of a `tokenizer.json`.
    pub(crate) fn new(
        mut json: Value,
        template: &str,
        dialect: &Dialect,
        end_spellings: &[&str],
        end_ids: &[u32],
    ) -> Result<Self, tokenizers::Error> {
        check_tokens(&json)?;
        let (mut control, mut silent) = (Vec::new(), HashSet::new());
        for token in json.get_mut("added_tokens").and_then(Value::as_array_mut).into_iter().flatten() {
            let (id, spelling) =
                token["id"].as_u64().zip(token["content"].as_str()).ok_or("an added token is incomplete")?;
            let (id, is_special) = (u32::try_from(id)?, token["special"] == true);
            // Checkpoints leave markers such as `<think>` unflagged, so that decoding keeps them.
            let is_markup =
                spelling.len() > 2 && spelling.starts_with(|c: char| !c.is_alphanumeric() && !c.is_whitespace());
            let is_marker = is_markup && dialect.uses(spelling);
            if is_special && !is_marker {
                silent.insert(id);
            }
            let is_barred = spelling.starts_with("<|") || spelling.starts_with("<｜");
            if is_special || is_marker || is_barred || is_markup && template.contains(spelling) {
                control.push((id, spelling.to_owned()));
                token["special"] = true.into();
            }
        }
        let tokenizer: Tokenizer = tokenizers::from_str(&json.to_string())?;
        let mut spellings = llguidance::token_bytes_from_tokenizer_json(&json)?;
        for spelling in
            spellings.iter_mut().filter(|bytes| bytes.len() > 1 && bytes[0] == TokTrie::SPECIAL_TOKEN_MARKER)
        {
            spelling.remove(0);
        }
        // The first is the one that a grammar ends with.
        let ends = end_spellings.iter().filter_map(|spelling| tokenizer.token_to_id(spelling));
        let (ends, mut seen) = (ends.chain(end_ids.iter().copied()), HashSet::new());
        let end_tokens: Vec<_> =
            ends.filter(|&token| (token as usize) < spellings.len() && seen.insert(token)).collect();
        silent.extend(&end_tokens);
        let control = ControlTokens::new(&control)?;
        Ok(Self {
            tokenizer,
            spellings,
            control_ids: control.ids.iter().copied().collect(),
            control,
            silent,
            end_tokens,
        })
    }

    /// A model may have more logits than this, as padding.
    pub fn size(&self) -> usize {
        self.spellings.len()
    }

    /// The size without the control tokens at the end, which a tokenizer may have more of than its model.
    pub fn plain_size(&self) -> usize {
        (0..self.size()).rfind(|&token| !self.control_ids.contains(&(token as u32))).map_or(0, |last| last + 1)
    }

    pub fn id(&self, spelling: &str) -> Option<u32> {
        self.tokenizer.token_to_id(spelling)
    }

    /// Empty for an id that only pads the model's vocabulary.
    pub fn spelling(&self, token: u32) -> &[u8] {
        self.spellings.get(token as usize).map_or(&[], Vec::as_slice)
    }

    /// What a token adds to a turn's text.
    pub(crate) fn text_bytes(&self, token: u32, is_first: bool) -> &[u8] {
        // SentencePiece writes a space before the first word, and drops it again when it decodes.
        let drops_space =
            || self.tokenizer.decode(&[token], &DecodeOptions::default()).is_ok_and(|text| !text.starts_with(' '));
        match self.spelling(token) {
            _ if self.silent.contains(&token) => &[],
            [b' ', rest @ ..] if is_first && drops_space() => rest,
            bytes => bytes,
        }
    }

    /// Each token's bytes, with silent tokens marked so that no grammar takes them for text.
    pub(crate) fn grammar_bytes(&self) -> Vec<Vec<u8>> {
        let mark = |token| self.silent.contains(&token).then_some(TokTrie::SPECIAL_TOKEN_MARKER);
        (0..)
            .zip(&self.spellings)
            .map(|(token, bytes)| mark(token).into_iter().chain(bytes.clone()).collect())
            .collect()
    }

    /// Encodes a rendered prompt, in which clients' text is escaped.
    pub(crate) fn encode(&self, rendered: &str) -> Result<Vec<u32>> {
        let stretches = rendered.split(SEAM).map(|stretch| self.encode_seamless(stretch));
        Ok(stretches.collect::<Result<Vec<_>>>()?.concat())
    }

    fn encode_seamless(&self, rendered: &str) -> Result<Vec<u32>> {
        // In one piece, exactly as transformers would, unless that turns some of the text into control tokens.
        let whole = self.encode_piece(&unescape(rendered), false)?;
        if whole.iter().filter(|id| self.control_ids.contains(id)).count() == self.control.find(rendered).count() {
            return Ok(whole);
        }
        encode_around(rendered, self.control.find(rendered), |text| self.encode_piece(&unescape(text), true))
    }

    /// Encodes text as the model would write it in the middle of its turn, with markers as their tokens.
    pub fn encode_markup(&self, text: &str) -> Vec<u32> {
        let markers = self.control.find(text).filter(|(token, _)| !self.silent.contains(token));
        encode_around(text, markers, |text| self.encode_inner(text)).unwrap_or_default()
    }

    fn encode_inner(&self, text: &str) -> Result<Vec<u32>> {
        let spells_text = |tokens: &[u32]| tokens.iter().flat_map(|&token| self.spelling(token)).eq(text.as_bytes());
        let tokens = self.encode_piece(text, true)?;
        if spells_text(&tokens) {
            return Ok(tokens);
        }
        // SentencePiece puts a space before a text, so give it something else to put it before.
        let guarded = self.encode_piece(&format!("\u{2}{text}"), true)?;
        let exact = (0..guarded.len()).map(|skipped| &guarded[skipped..]).find(|tokens| spells_text(tokens));
        exact.map(<[u32]>::to_vec).ok_or_else(|| Error::internal("the tokenizer changes this text"))
    }

    /// Adds no BOS: that is the template's to write.
    fn encode_piece(&self, text: &str, control_as_text: bool) -> Result<Vec<u32>> {
        let options = EncodeOptions::no_specials().without_truncation().without_padding();
        let mut tokens = Vec::new();
        let outcome =
            self.tokenizer.encode_into(text, &options.with_encode_special_tokens(control_as_text), &mut tokens);
        outcome.map_err(|error| Error::invalid(format!("the prompt can't be tokenized: {error}")))?;
        Ok(tokens.into_iter().map(u32::from).collect())
    }
}

/// Refuses what the libraries would fill the memory over, as their tables run to the highest id, or would panic at.
fn check_tokens(json: &Value) -> Result<(), String> {
    let listed = || json["model"]["vocab"].as_object().into_iter().flatten();
    let added = json["added_tokens"].as_array().into_iter().flatten().map(|token| &token["id"]);
    let ids: Vec<_> = listed().map(|(_, id)| id).chain(added).filter_map(Value::as_u64).collect();
    if let Some(id) = ids.iter().find(|&&id| id >= ids.len() as u64 + MAX_UNUSED_IDS) {
        return Err(format!("a token has the id {id}, and there are only {} tokens", ids.len()));
    }
    let is_byte = |rest: &str| rest.len() == 3 && rest.ends_with('>') && u8::from_str_radix(&rest[..2], 16).is_ok();
    let misspelled = listed().find(|(token, _)| token.strip_prefix("<0x").is_some_and(|rest| !is_byte(rest)));
    match misspelled.filter(|_| json["decoder"].to_string().contains("ByteFallback")) {
        Some((token, _)) => Err(format!("the token `{token}` starts like a byte's, and is none")),
        None => Ok(()),
    }
}

/// Encodes the text between `tokens`, whose places in it are known.
fn encode_around(
    text: &str,
    tokens: impl Iterator<Item = (u32, Range<usize>)>,
    encode: impl Fn(&str) -> Result<Vec<u32>>,
) -> Result<Vec<u32>> {
    let (mut ids, mut done) = (Vec::new(), 0);
    for (id, range) in tokens {
        ids.extend(encode(&text[done..range.start])?);
        ids.push(id);
        done = range.end;
    }
    ids.extend(encode(&text[done..])?);
    Ok(ids)
}
