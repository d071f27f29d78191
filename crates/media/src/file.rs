//! What kind of file some bytes are, and plain text, which needs no parser.

use encoding_rs::{Encoding, UTF_8};

use crate::{Result, refuse};

pub const MAX_TEXT_BYTES: usize = 4 << 20;
/// The container of Office's old formats, and of its new ones when they have a password.
const COMPOUND_FILE: &[u8] = b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1";

#[derive(PartialEq)]
pub enum Kind {
    Pdf,
    Docx,
    Text,
}

impl Kind {
    pub fn of(bytes: &[u8]) -> Result<Self> {
        if bytes.starts_with(COMPOUND_FILE) {
            let name: Vec<_> = "EncryptedPackage".encode_utf16().flat_map(u16::to_le_bytes).collect();
            return match contains(bytes, &name) {
                true => refuse(ENCRYPTED),
                false => refuse("is in one of Office's old formats: save it as DOCX, PDF or CSV"),
            };
        }
        Ok(match bytes.trim_ascii_start() {
            [b'%', b'P', b'D', b'F', b'-', ..] => Self::Pdf,
            [b'P', b'K', 3, 4, ..] => Self::Docx,
            _ => Self::Text,
        })
    }
}

pub const ENCRYPTED: &str = "is encrypted: send a copy that needs no password";

pub fn contains(bytes: &[u8], part: &[u8]) -> bool {
    memchr::memmem::find(bytes, part).is_some()
}

/// A byte order mark outranks `charset`.
pub fn plain_text(bytes: &[u8], charset: Option<&str>) -> Result<String> {
    let Some(encoding) = charset.map_or(Some(UTF_8), |label| Encoding::for_label(label.as_bytes())) else {
        return refuse("names a charset that is not known");
    };
    let (text, encoding, is_malformed) = encoding.decode(bytes);
    if let Some((before, _)) = text.split_once('\0') {
        return refuse(format!(
            "is not a PDF, a DOCX or text: line {} has a NUL character, as binary files do, and UTF-16 with no byte \
            order mark. Save it as UTF-8 text",
            before.split('\n').count()
        ));
    }
    if is_malformed {
        return refuse(format!(
            "is not text in {}: it may be in a Windows code page, as Excel's plain CSV is. Save it as UTF-8 (in Excel, \
            as \"CSV UTF-8\"), or name its encoding in its media type, as in text/csv;charset=windows-1252",
            encoding.name()
        ));
    }
    within_limit(text.replace("\r\n", "\n").replace('\r', "\n"))
}

pub fn within_limit(text: String) -> Result<String> {
    match text.len() {
        ..=MAX_TEXT_BYTES => Ok(text),
        _ => refuse(format!("holds more than {} MiB of text", MAX_TEXT_BYTES >> 20)),
    }
}
