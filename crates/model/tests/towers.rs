//! Each image encoder, from pixels to rows, against its reference implementation.

use std::path::Path;

use candle_core::Device::Cpu;
use candle_core::Tensor;
use tallow_kernels::{Backend, Isa, Reference};
use tallow_model::{Picture, load_tower};

/// As in tests/pictures.py.
fn pattern(width: usize, height: usize) -> Picture {
    let value = |at: usize| {
        let (x, y, channel) = (at / 3 % width, at / 3 / width, at % 3);
        (x * (3 + channel) + y * (7 - 2 * channel) + 90 * ((x / 5 + y / 3 + channel) % 3)) as u8
    };
    Picture { width, height, rgb: (0..3 * width * height).map(value).collect() }
}

fn check(backend: &dyn Backend, limit: f32) {
    for name in ["smolvlm", "inkling", "kimi-k3"] {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures/vision").join(name);
        let tower = load_tower(&folder, backend, Default::default()).unwrap().unwrap();
        let pictures = candle_core::safetensors::load(folder.join("expected.safetensors"), &Cpu).unwrap();
        assert_eq!(pictures.len(), 5);
        for (size, expected) in pictures {
            let [width, height] = <[_; 2]>::from(size.split_once('x').unwrap()).map(|side| side.parse().unwrap());
            let views = tower.views(&pattern(width, height));
            let rows =
                Tensor::cat(&views.iter().map(|view| tower.encode(view).unwrap()).collect::<Vec<_>>(), 0).unwrap();
            let places: usize = tower.layout(width, height).iter().map(|(_, rows)| rows).sum();
            assert_eq!([places, rows.dims()[0]], [expected.dims()[0]; 2], "{name}, {size}");
            let errors = (rows.narrow(1, 0, expected.dims()[1]).unwrap() - expected).unwrap();
            let worst: f32 = errors.abs().and_then(|errors| errors.max_all()?.to_scalar()).unwrap();
            assert!(worst < limit, "{name}, {size}: {worst}");
        }
    }
}

/// A pixel that is resized wrongly by one would show.
#[test]
fn rows_match_exactly() {
    check(&Reference::exact(Cpu), 1e-4);
}

#[test]
fn the_tuned_kernels_stay_close() {
    Isa::available().for_each(|isa| check(isa.backend(2).unwrap().as_ref(), 1e-2));
}
