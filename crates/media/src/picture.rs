//! Decodes an image as a viewer would show it.

use std::io::Cursor;
use std::panic::UnwindSafe;
use std::sync::Mutex;

use image::metadata::Orientation::{Rotate90, Rotate90FlipH, Rotate270, Rotate270FlipH};
use image::{DynamicImage, ImageDecoder, ImageError, ImageFormat, ImageReader, Rgb, RgbImage};

use crate::file::contains;
use crate::{Error, Result, damaged, refuse};

const FORMATS: [ImageFormat; 4] = [ImageFormat::Png, ImageFormat::Jpeg, ImageFormat::WebP, ImageFormat::Gif];
const MAX_SIDE: u32 = 16_384;
const MAX_MEGAPIXELS: u64 = 64;
/// Images that decode to more than this take turns, as a tiny file can come to hundreds of megabytes.
const LARGE_BYTES: u64 = 48 << 20;

static LARGE_TURN: Mutex<()> = Mutex::new(());

fn format_of(bytes: &[u8]) -> Option<ImageFormat> {
    image::guess_format(bytes).ok().filter(|format| FORMATS.contains(format))
}

pub fn is_image(bytes: &[u8]) -> bool {
    format_of(bytes).is_some()
}

/// The width and height that [`decode_image`] would give, from the header alone.
pub fn image_size(bytes: &[u8]) -> Result<[usize; 2]> {
    guarded(|| {
        let mut decoder = open(bytes)?;
        let ((width, height), orientation) = (decoder.dimensions(), decoder.orientation()?);
        let is_on_its_side = matches!(orientation, Rotate90 | Rotate270 | Rotate90FlipH | Rotate270FlipH);
        Ok(if is_on_its_side { [height, width] } else { [width, height] }.map(|side| side as usize))
    })
}

/// Upright, and on white where it is transparent. Of an animation, the first frame.
pub fn decode_image(bytes: &[u8]) -> Result<RgbImage> {
    guarded(|| {
        let mut decoder = open(bytes)?;
        let _turn = (decoder.total_bytes() > LARGE_BYTES).then(|| LARGE_TURN.lock());
        let orientation = decoder.orientation()?;
        let mut image = DynamicImage::from(on_white(DynamicImage::from_decoder(decoder)?));
        image.apply_orientation(orientation);
        Ok(image.into_rgb8())
    })
}

fn guarded<T>(work: impl FnOnce() -> Result<T> + UnwindSafe) -> Result<T> {
    std::panic::catch_unwind(work).map_err(|_| damaged("its decoder gave up"))?
}

/// The decoder would fill the missing part of a JPEG with grey. A thumbnail, among the first segments, has its own end.
fn has_end(jpeg: &[u8]) -> bool {
    let mut rest = &jpeg[2..];
    while let [0xff, 0xe0..=0xef, high, low, ..] = *rest {
        rest = rest.get(2 + usize::from(u16::from_be_bytes([high, low]))..).unwrap_or_default();
    }
    contains(rest, &[0xff, 0xd9])
}

fn open(bytes: &[u8]) -> Result<impl ImageDecoder> {
    let Some(format) = format_of(bytes) else { return refuse("is not a PNG, JPEG, WebP or GIF image") };
    if format == ImageFormat::Jpeg && !has_end(bytes) {
        return Err(damaged("the JPEG is cut short"));
    }
    let decoder = ImageReader::with_format(Cursor::new(bytes), format).into_decoder()?;
    let (width, height) = decoder.dimensions();
    if width.max(height) > MAX_SIDE || u64::from(width) * u64::from(height) > MAX_MEGAPIXELS * 1_000_000 {
        return refuse(format!(
            "has {width} by {height} pixels, and the limits are {MAX_SIDE} a side and {MAX_MEGAPIXELS} million in all"
        ));
    }
    if width.min(height) == 0 { Err(damaged("it has no pixels")) } else { Ok(decoder) }
}

fn on_white(image: DynamicImage) -> RgbImage {
    if !image.has_alpha() {
        return image.into_rgb8();
    }
    let image = image.into_rgba8();
    RgbImage::from_fn(image.width(), image.height(), |x, y| {
        let [colour @ .., alpha] = image[(x, y)].0.map(u32::from);
        Rgb(colour.map(|value| ((value * alpha + 255 * (255 - alpha) + 127) / 255) as u8))
    })
}

impl From<ImageError> for Error {
    fn from(error: ImageError) -> Self {
        match error {
            ImageError::Unsupported(_) | ImageError::Limits(_) => Self::Refused(format!("can't be decoded: {error}")),
            _ => damaged(error),
        }
    }
}
