//! Images to pixels, and files to text. The bytes decide what a thing is, whatever its sender called it.

mod docx;
mod file;
mod pdf;
mod picture;
mod reader;
mod sheet;
mod word;

pub use file::MAX_TEXT_BYTES;
pub use picture::{decode_image, image_size, is_image};
pub use reader::{FileReader, serve_reader};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Each message completes a sentence about the image or the file.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The fault is in the bytes.
    #[error("{0}")]
    Refused(String),
    #[error("can't be read, as the server's file reader doesn't run: {0}")]
    Reader(std::io::Error),
}

fn refuse<T>(why: impl ToString) -> Result<T> {
    Err(Error::Refused(why.to_string()))
}

fn damaged(cause: impl std::fmt::Display) -> Error {
    Error::Refused(format!("is damaged: {cause}"))
}
