//! The text of a Word document: its body, and then its notes, headers and footers.

use std::io::{Cursor, Read};

use roxmltree::{Document, Node};
use zip::ZipArchive;

use crate::word::write;
use crate::{Result, damaged, refuse};

const MAX_UNPACKED_BYTES: u64 = 64 << 20;
/// How the content types of the parts with text end, in the order that they are read.
const PARTS: [&str; 5] = ["document.main+xml", "footnotes+xml", "endnotes+xml", "header+xml", "footer+xml"];
const WORD: &str = "application/vnd.openxmlformats-officedocument.wordprocessingml.";

struct Package<'a> {
    archive: ZipArchive<Cursor<&'a [u8]>>,
    bytes_left: u64,
}

pub fn text(bytes: &[u8]) -> Result<String> {
    let archive = ZipArchive::new(Cursor::new(bytes)).map_err(damaged)?;
    let not_word = || refuse("is a ZIP archive, but no DOCX. Save a spreadsheet as CSV, and anything else as PDF");
    if archive.index_for_name("[Content_Types].xml").is_none() {
        return not_word();
    }
    let mut package = Package { archive, bytes_left: MAX_UNPACKED_BYTES };
    let types = package.unpack("[Content_Types].xml")?;
    let types = Document::parse(&types).map_err(damaged)?;
    let names_of = |part| {
        let is_part =
            move |node: &Node| node.attribute("ContentType").and_then(|kind| kind.strip_prefix(WORD)) == Some(part);
        types.descendants().filter(is_part).filter_map(|node| node.attribute("PartName"))
    };
    if names_of(PARTS[0]).next().is_none() {
        return not_word();
    }
    let mut parts = Vec::new();
    for name in PARTS.into_iter().flat_map(names_of) {
        let (xml, mut text) = (package.unpack(name.trim_start_matches('/'))?, String::new());
        write(Document::parse(&xml).map_err(damaged)?.root(), &mut text);
        parts.extend((!text.trim().is_empty()).then(|| text.trim_matches('\n').to_owned()));
    }
    parts.dedup();
    if parts.is_empty() {
        refuse("is a DOCX with no text. If it is scanned, send its images")
    } else {
        Ok(parts.join("\n\n"))
    }
}

impl Package<'_> {
    fn unpack(&mut self, name: &str) -> Result<String> {
        let (part, mut bytes) = (self.archive.by_name(name).map_err(damaged)?, Vec::new());
        part.take(self.bytes_left + 1).read_to_end(&mut bytes).map_err(damaged)?;
        let Some(left) = self.bytes_left.checked_sub(bytes.len() as u64) else {
            return refuse(format!("unpacks to more than {} MiB of XML", MAX_UNPACKED_BYTES >> 20));
        };
        self.bytes_left = left;
        Ok(encoding_rs::UTF_8.decode(&bytes).0.into())
    }
}
