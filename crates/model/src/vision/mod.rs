//! Image encoders, whose rows take the place of token embeddings. One file and one line here for each.

mod encoder;
mod inkling;
mod kimi;
mod picture;
mod smolvlm;

use std::path::Path;

use candle_core::Tensor;
pub use picture::Picture;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use tallow_kernels::{Backend, Bits};

use crate::loader::{Contents, Loader};
use crate::{Error, LoadOptions, Result, read_json};

pub trait Tower: Send + Sync {
    /// What the chat template writes for an image.
    fn placeholder(&self) -> &'static str;

    /// The token that each row stands in the prompt as.
    fn token(&self) -> u32;

    /// What replaces the placeholder of an image of this size: markup, each piece followed by a number of rows.
    fn layout(&self, width: usize, height: usize) -> Vec<(String, usize)>;

    /// Cuts a picture into the parts that are encoded one by one.
    fn views(&self, picture: &Picture) -> Vec<Picture>;

    /// `[rows, hidden]`, on the host. The rows of all views, in order, are those of the layout.
    fn encode(&self, view: &Picture) -> candle_core::Result<Tensor>;
}

type Load = fn(&mut Loader, &Preprocessor) -> Result<Box<dyn Tower>>;

/// Each `model_type`, and how the names of its tower's tensors start.
const TOWERS: &[(&str, &[&str], Load)] = &[
    ("idefics3", &["model.vision_model.", "model.connector."], smolvlm::load),
    ("inkling_mm_model", &["model.visual.", "model.vision_tower."], inkling::load),
    ("kimi_k3", &["vision_tower.", "mm_projector."], kimi::load),
];

/// `None` if the checkpoint has no tower that we know. `host` is a CPU back end.
pub fn load_tower(folder: &Path, host: &dyn Backend, options: LoadOptions) -> Result<Option<Box<dyn Tower>>> {
    // A tower is small, and its products are bound by arithmetic: fewer bits would only cost accuracy.
    let options = LoadOptions { quantize: options.quantize.and(Some(Bits::Eight)), ..LoadOptions::default() };
    let mut loader = Loader::open(folder, (host, None), options, Contents::Read)?;
    let model_type = loader.settings.get("model_type").and_then(Value::as_str);
    let known = TOWERS.iter().find(|(name, ..)| Some(*name) == model_type);
    let Some((_, _, load)) = known.filter(|(_, starts, _)| loader.keep_only(starts)) else { return Ok(None) };
    let tower = load(&mut loader, &Preprocessor(folder))?;
    loader.finish(|_| false)?;
    Ok(Some(tower))
}

/// The settings of a checkpoint's image processor, which newer exports keep inside those of the whole processor.
struct Preprocessor<'a>(&'a Path);

impl Preprocessor<'_> {
    fn parse<T: DeserializeOwned>(&self) -> Result<T> {
        let [outer, own] = ["processor_config.json", "preprocessor_config.json"].map(|name| self.0.join(name));
        let read = |path: &Path| if path.exists() { read_json(path) } else { Ok(Map::new()) };
        let (path, settings) = match read(&outer)?.remove("image_processor") {
            Some(settings) => (outer, settings),
            None => (own.clone(), read(&own)?.into()),
        };
        let is_scaled = settings["rescale_factor"].as_f64().is_none_or(|factor| (factor * 255.0 - 1.0).abs() < 1e-4);
        if !is_scaled || settings["do_rescale"] == false || settings["do_normalize"] == false {
            return Err(Error::file(&path, "pixels must be rescaled by 1/255, and normalized"));
        }
        serde_path_to_error::deserialize(settings).map_err(|error| Error::file(&path, error))
    }
}

fn vision_config<T: DeserializeOwned>(loader: &Loader) -> Result<T> {
    loader.settings.parse_first(&["vision_config"])?.ok_or_else(|| loader.settings.error("it has no vision_config"))
}
