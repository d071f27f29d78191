//! The text of a PDF, line by line in the order that its pages draw them.

use std::io::{self, ErrorKind};

use flate2::read::ZlibDecoder;
use hayro_interpret::hayro_syntax::object::{Array, Stream};
use hayro_interpret::hayro_syntax::page::Page;
use hayro_interpret::hayro_syntax::{Filter, LoadPdfError, Pdf};
use hayro_interpret::kurbo::{Affine, Rect};
use hayro_interpret::{Context, InterpreterCache, InterpreterSettings, interpret_page};

use crate::file::{ENCRYPTED, contains, within_limit};
use crate::sheet::Sheet;
use crate::{Result, damaged, refuse};

const MAX_PAGES: usize = 500;

pub fn text(bytes: Vec<u8>) -> Result<String> {
    // The parser would make what it can of the first part, and the rest would be lost unnoticed.
    if !contains(&bytes[bytes.len().saturating_sub(4096)..], b"%%EOF") {
        return Err(damaged("the PDF is cut short"));
    }
    let pdf = match Pdf::new(bytes) {
        Ok(pdf) => pdf,
        Err(LoadPdfError::Decryption(_)) => return refuse(ENCRYPTED),
        Err(LoadPdfError::Invalid) => return Err(damaged("the PDF's structure can't be read")),
    };
    if pdf.pages().len() > MAX_PAGES {
        return refuse(format!("has {} pages, and the limit is {MAX_PAGES}", pdf.pages().len()));
    }
    let (cache, mut text, mut has_text, mut has_scans) = (InterpreterCache::new(), String::new(), false, false);
    for (number, page) in (1..).zip(pdf.pages().iter()) {
        if !is_whole(page) {
            return Err(damaged(format!("page {number} can't be read")));
        }
        let (mut sheet, settings) = (Sheet::default(), InterpreterSettings::default());
        let area = Rect::ZERO.with_size((f64::from(page.base_dimensions().0), f64::from(page.base_dimensions().1)));
        interpret_page(page, &mut Context::new(Affine::IDENTITY, area, &cache, pdf.xref(), settings), &mut sheet);
        let (has_images, written) = (sheet.has_images, sheet.into_text());
        let is_scan = written.is_empty() && has_images;
        (has_text, has_scans) = (has_text || !written.is_empty(), has_scans || is_scan);
        text += &format!("[Page {number}{}]\n{written}\n", if is_scan { ": an image, with no text" } else { "" });
        text = within_limit(text)?;
    }
    match (has_text, has_scans) {
        (false, true) => refuse("is scanned: its pages are images, with no text. Run OCR on it, or send the images"),
        (false, false) => refuse("is a PDF with no text"),
        _ if text.matches(char::REPLACEMENT_CHARACTER).count() > text.chars().count() / 2 => {
            refuse("has fonts that don't say which characters they draw. Run OCR on it, or send its pages as images")
        }
        _ => Ok(text),
    }
}

/// As viewers do, the parser would quietly show as much of a corrupt page as it could unpack.
fn is_whole(page: &Page) -> bool {
    let several = page.raw().get::<Array>(b"Contents");
    let mut streams = several.iter().flat_map(|all| all.filter_iter::<Stream>()).chain(page.raw().get(b"Contents"));
    let is_corrupt = |stream: Stream| {
        let unpack = || io::copy(&mut ZlibDecoder::new(&*stream.raw_data()), &mut io::sink());
        stream.filters().first() == Some(&Filter::FlateDecode)
            && unpack().is_err_and(|error| error.kind() != ErrorKind::UnexpectedEof)
    };
    !streams.any(is_corrupt) && (page.page_stream().is_some() || !page.raw().contains_key(b"Contents"))
}
