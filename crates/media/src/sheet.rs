//! Takes the drawing of a PDF's page, and keeps only its words.

use hayro_interpret::font::{Glyph, GlyphRun};
use hayro_interpret::hayro_cmap::BfString;
use hayro_interpret::hayro_syntax::object::{self, Dict};
use hayro_interpret::kurbo::{Affine, BezPath, Point, Vec2};
use hayro_interpret::{BlendMode, ClipPath, Device, DrawMode, DrawProps, Image, ImageDrawProps, SoftMask};

/// Glyphs are drawn on a square of this size.
const EM: f64 = 1000.0;
/// The least gaps, in ems, that part two words, two columns and two lines.
const WORD_GAP: f64 = 0.15;
const COLUMN_GAP: f64 = 1.5;
const LINE_GAP: f64 = 0.7;

#[derive(Default)]
pub struct Sheet {
    pub has_images: bool,
    text: String,
    /// Its glyphs may come in any order: LibreOffice, for one, draws a line font by font.
    line: Vec<Letter>,
    /// Where the last run of glyphs began.
    last_run: Option<Affine>,
    /// How many stretches of marked content are open.
    depth: usize,
    /// The depth of a stretch that spells its own text, and that text until it is written. Thai and Indic scripts
    /// depend on these, as their glyphs are not their characters.
    spelled: Option<(usize, String)>,
}

/// A glyph, with any marks that sit on it.
struct Letter {
    start: Point,
    end: Point,
    /// Runs along the line.
    em: Vec2,
    text: String,
}

impl Letter {
    /// How far `point` is from its end, in ems along the line and across it.
    fn gap_to(&self, point: Point) -> (f64, f64) {
        let (gap, square) = (point - self.end, self.em.hypot2());
        (gap.dot(self.em) / square, gap.cross(self.em).abs() / square)
    }
}

impl Sheet {
    pub fn into_text(mut self) -> String {
        self.end_line();
        self.text.trim().into()
    }

    /// `place` takes the glyph's own square to the page.
    fn write(&mut self, glyph: &Glyph, place: Affine) {
        let advance = match glyph {
            Glyph::Outline(glyph) => glyph.advance_width(),
            Glyph::Type3(glyph) => glyph.advance_width(),
        };
        let [start, end, one] = [0.0, advance.map_or(EM / 2.0, f64::from), EM].map(|x| place * Point::new(x, 0.0));
        let text = match (&mut self.spelled, glyph.as_unicode()) {
            (Some((_, text)), _) => std::mem::take(text),
            (None, Some(BfString::Char(character))) => character.into(),
            (None, Some(BfString::String(text))) => text,
            (None, None) => char::REPLACEMENT_CHARACTER.into(),
        };
        match self.line.last_mut() {
            Some(base) if start == end => return base.text += &text,
            Some(last) if last.gap_to(start).1 > LINE_GAP => self.end_line(),
            _ => {}
        }
        self.line.push(Letter { start, end, em: one - start, text });
    }

    fn end_line(&mut self) {
        let mut line = std::mem::take(&mut self.line);
        let Some(along) = line.first().map(|first| first.em) else { return };
        line.sort_by(|a, b| a.start.to_vec2().dot(along).total_cmp(&b.start.to_vec2().dot(along)));
        for (index, letter) in line.iter().enumerate() {
            let is_spaced = self.text.ends_with(' ') || letter.text.starts_with(' ');
            match line[..index].last().map_or(0.0, |last| last.gap_to(letter.start).0) {
                COLUMN_GAP.. => self.text.push('\t'),
                WORD_GAP.. if !is_spaced => self.text.push(' '),
                _ => {}
            }
            self.text += &letter.text;
        }
        self.text.push('\n');
    }
}

impl<'a> Device<'a> for Sheet {
    fn draw_glyph_run(&mut self, run: &GlyphRun<'_, 'a>, props: DrawProps<'a>, mode: &DrawMode) {
        // Text that is both filled and outlined, as false bold is, comes twice.
        let start = run.glyphs().first().map(|glyph| props.transform * glyph.transform());
        if std::mem::replace(&mut self.last_run, start) != start || !matches!(mode, DrawMode::Stroke(_)) {
            run.glyphs().iter().for_each(|glyph| self.write(glyph, props.transform * glyph.transform()));
        }
    }

    fn draw_image(&mut self, _: Image<'a, '_>, _: ImageDrawProps<'a>) {
        self.has_images = true;
    }

    fn begin_marked_content(&mut self, _: &[u8], properties: Option<&Dict>) {
        self.depth += 1;
        if let Some(text) = properties.and_then(|properties| properties.get::<object::String>(b"ActualText")) {
            // UTF-16 with a mark, or else an encoding that differs from this one only in rare punctuation.
            let text = encoding_rs::WINDOWS_1252.decode(text.as_bytes()).0;
            self.spelled.get_or_insert((self.depth, text.into()));
        }
    }

    fn end_marked_content(&mut self) {
        let unwritten = self.spelled.take_if(|(depth, _)| *depth == self.depth).map(|(_, text)| text);
        self.line.last_mut().map_or(&mut self.text, |last| &mut last.text).extend(unwritten);
        self.depth = self.depth.saturating_sub(1);
    }

    fn draw_path(&mut self, _: &BezPath, _: DrawProps<'a>, _: &DrawMode) {}
    fn push_clip_path(&mut self, _: &ClipPath) {}
    fn pop_clip(&mut self) {}
    fn push_transparency_group(&mut self, _: f32, _: Option<SoftMask<'a>>, _: BlendMode, _: bool, _: bool) {}
    fn pop_transparency_group(&mut self) {}
}
